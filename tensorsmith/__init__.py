"""Compiles models into engines, and runs them. `__all__` is the public API; the subpackages are internal."""

from __future__ import annotations

import os
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tensorsmith.errors import (
    AdapterError,
    ArtifactError,
    DataError,
    GateError,
    InputError,
    MissingExtraError,
    ModelError,
    RecipeError,
    RunError,
    TensorsmithError,
)
from tensorsmith.version import VERSION as __version__

if TYPE_CHECKING:
    from tensorsmith.runtime.decoding import Completion, Piece, Stream
    from tensorsmith.runtime.engine import Engine
    from tensorsmith.runtime.loading import load

__all__ = [
    "AdapterError",
    "ArtifactError",
    "Completion",
    "DataError",
    "Engine",
    "GateError",
    "InputError",
    "MissingExtraError",
    "ModelError",
    "Piece",
    "RecipeError",
    "RunError",
    "Stream",
    "TensorsmithError",
    "__version__",
    "compile",
    "load",
]

# ONNX Runtime reads this once, as it loads.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")


def compile(recipe: str | os.PathLike[str], out: str | os.PathLike[str] | None = None) -> Path:
    """Compiles and validates `recipe`, and returns the artifact's folder: `out`, or else `build/NAME`.

    Raises `GateError` if a gate fails. Whatever goes wrong, an earlier artifact there stays as it was.
    """
    from tensorsmith.compiler.pipeline import compile_recipe
    from tensorsmith.progress import Progress

    return compile_recipe(Path(recipe), None if out is None else Path(out), Progress()).path


if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        """The runtime loads on first use, so that `--help` need not wait for it."""
        if name not in __all__:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        from tensorsmith.runtime import decoding, loading

        return getattr(decoding if name in decoding.__all__ else loading, name)
