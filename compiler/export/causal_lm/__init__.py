"""Exports any causal language model of transformers as a decoder's step, from what it is seen to do."""
