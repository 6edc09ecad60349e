"""OpenAI's routes for a decoder.

A body's `parameters` become an `order`, whose streams a `job` follows on the event loop, for `replies` to write.
"""
