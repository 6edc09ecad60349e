"""Paths as users write them."""

from __future__ import annotations

import os
from pathlib import Path


def expand_home(path: str | os.PathLike[str]) -> Path:
    """A `~` of an unknown user stays as it is, where pathlib would raise."""
    return Path(os.path.expanduser(path))  # noqa: PTH111
