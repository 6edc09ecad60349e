"""Benchmarks of embedding tables that are larger than memory."""
