"""Finds the native operator library that ONNX Runtime loads, and says which vector path it runs."""

from __future__ import annotations

import ctypes
import os
from pathlib import Path

from tensorsmith.errors import TensorsmithError
from tensorsmith.paths import expand_home

INPUT_ERROR_PREFIX = "tensorsmith input: "
"""In an error from ONNX Runtime, what follows this is a kernel's message about the caller's input."""
ARTIFACT_ERROR_PREFIX = "tensorsmith artifact: "
"""What follows this names a table file, and says what is wrong with it."""


def library_path() -> Path:
    """The file to give to `SessionOptions.register_custom_ops_library`."""
    if override := os.environ.get("TENSORSMITH_KERNELS"):
        path = expand_home(override).resolve()
        if not path.is_file():
            raise TensorsmithError(
                f"TENSORSMITH_KERNELS names {path}, which is not a file. "
                "Point it at a build of the kernel library, or unset it."
            )
        return path
    path = Path(__file__).resolve().with_name("_native.so")
    if not path.is_file():
        raise TensorsmithError(
            f"The kernel library {path} is not built. In tensorsmith's source folder, run: pip install . "
            "(or, to work in the checkout: python setup.py build_ext --inplace)"
        )
    return path


def vector_paths() -> list[str]:
    """The vector paths that this CPU can run, with the best last."""
    path = library_path()
    try:
        name_of = ctypes.CDLL(str(path)).tensorsmith_vector_path
    except (OSError, AttributeError) as error:
        raise TensorsmithError(
            f"The kernel library {path} cannot be loaded: {error}. Install tensorsmith again on this machine."
        ) from error
    name_of.argtypes, name_of.restype = [ctypes.c_size_t], ctypes.c_char_p
    names: list[str] = []
    while name := name_of(len(names)):
        names.append(name.decode())
    return names


def vector_path() -> str:
    """The path that a kernel created now would use: the best, unless TENSORSMITH_ISA names another."""
    paths = vector_paths()
    chosen = os.environ.get("TENSORSMITH_ISA") or paths[-1]
    if chosen not in paths:
        raise TensorsmithError(
            f"TENSORSMITH_ISA is '{chosen}', which is not a vector path of this CPU. "
            f"Unset it, or use one of: {', '.join(paths)}"
        )
    return chosen
