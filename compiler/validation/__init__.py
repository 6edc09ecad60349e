"""Compares an engine with its source model, judges the gates, and finds what did the harm when one fails."""
