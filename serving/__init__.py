"""Serves artifacts over HTTP, and ships them to Triton."""
