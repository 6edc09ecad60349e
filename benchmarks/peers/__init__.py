"""Installs other engines in virtual environments of their own, and runs them in processes of their own."""
