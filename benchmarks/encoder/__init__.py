"""The peers of `benchmarks.distilbert`."""
