"""Validates an engine that switches adapters: each against PEFT, their mix in one batch, and the router."""
