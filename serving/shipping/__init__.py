"""Writes an artifact into a Triton model repository, and runs it inside Triton's Python backend."""

ARTIFACT = "artifact"
"""The folder, within a version of the Python backend, that holds the artifact."""
WRAPPED = "wrapped"
"""The config's parameter that is "true" where each tensor has a first axis of size 1 before its own."""
