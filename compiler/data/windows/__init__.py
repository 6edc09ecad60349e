"""A decoder's data: windows of token ids, read from files or written by the model itself."""

from tensorsmith.compiler.data.windows.generating import Author, generate_windows, synthetic_windows
from tensorsmith.compiler.data.windows.loading import Windows, load_validation_windows, load_windows

__all__ = [
    "Author",
    "Windows",
    "generate_windows",
    "load_validation_windows",
    "load_windows",
    "synthetic_windows",
]
