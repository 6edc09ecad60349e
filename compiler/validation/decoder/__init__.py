"""Holds a decoder to its source, through prefill and through step-by-step decode."""
