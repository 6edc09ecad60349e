"""Lowers the dialect and builds an engine, one module a target."""
