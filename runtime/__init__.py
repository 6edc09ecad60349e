"""Loads artifacts and executes them."""
