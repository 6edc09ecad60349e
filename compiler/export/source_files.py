"""Hashes the files that a source model is made from, which may be a terabyte."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path

from tensorsmith.hashing import hash_file
from tensorsmith.progress import Progress

SLOW_BYTES = 1 << 28


def hash_files(paths: Sequence[Path], progress: Progress) -> dict[Path, str]:
    """It is a stage of its own only where it takes a while."""
    total = sum(path.stat().st_size for path in paths)
    with (progress if total > SLOW_BYTES else Progress()).stage("Hash the source", total) as advance:
        return {path: hash_file(path, advance) for path in paths}
