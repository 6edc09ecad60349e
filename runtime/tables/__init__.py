"""Holds embedding tables in memory, or in their files."""
