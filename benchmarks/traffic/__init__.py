"""Benchmarks of the caches, the canary, the breakers and exploration."""
