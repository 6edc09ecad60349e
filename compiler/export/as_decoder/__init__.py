"""Makes a decoder of a `torch` or `onnx` source that maps whole sequences of token ids to logits.

`step` has the order of the work. Nothing here knows an architecture: what a value holds is found by running it.
"""
