"""Keeps a PyTorch module's large tables in files, from its construction to its last run."""
