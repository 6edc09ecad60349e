"""Every error meant for a user. A message names the cause and then the fix; anything else is our bug."""

from __future__ import annotations

from pathlib import Path

CLOSED = "this engine is closed. Load the artifact again"


class TensorsmithError(Exception):
    """The base of all errors meant for a user. `exit_status` is what a command ends with."""

    exit_status = 2


class RecipeError(TensorsmithError):
    """The recipe cannot be read, or asks for something that cannot be done.

    `key` is the path to the entry at fault, such as `("passes", "quantize", "skip")`. Code that sees no
    file sets it, and the compiler turns it into a file and a line.
    """

    def __init__(self, message: str, *, key: tuple[str | int, ...] = ()) -> None:
        super().__init__(message)
        self.key = key


class DataError(TensorsmithError):
    """A calibration, validation or input file cannot be used."""


class ModelError(TensorsmithError):
    """The source model cannot be loaded, exported or compiled."""


class InputError(TensorsmithError):
    """An argument or an array given to an engine is not what it takes."""


class AdapterError(InputError):
    """An adapter is unknown, or its folder holds something that the engine cannot switch."""


class ArtifactError(TensorsmithError):
    """An artifact is missing, altered or too new, or its folder cannot be used."""


class MissingExtraError(TensorsmithError):
    """An optional dependency is not installed."""

    def __init__(self, purpose: str, package: str, extra: str) -> None:
        super().__init__(
            f"{purpose} needs {package}, which is not installed. "
            f"In tensorsmith's source folder, run: pip install '.[{extra}]'"
        )
        self._arguments = (purpose, package, extra)

    def __reduce__(self) -> tuple[type[MissingExtraError], tuple[str, str, str]]:
        """Lets it cross from a worker process, which builds an error again from its arguments."""
        return type(self), self._arguments


class RunError(TensorsmithError):
    """Good input, but the work failed: a full disk, too little memory, an engine that stopped."""

    exit_status = 1


class GateError(TensorsmithError):
    """The built engine missed a gate. `report` is the page that shows by how much."""

    exit_status = 1

    def __init__(self, message: str, *, report: Path | None = None) -> None:
        super().__init__(message)
        self.report = report
