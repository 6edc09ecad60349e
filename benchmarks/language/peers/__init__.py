"""Other engines, each in a process and a virtual environment of its own.

`genai`, `llama`, `gguf_files` and `worker` run in those environments, where tensorsmith is not installed.
"""
