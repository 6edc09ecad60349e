"""Applies LoRA adapters to a source model: for good with `mode: merge`, and as the reference with `switch`."""
