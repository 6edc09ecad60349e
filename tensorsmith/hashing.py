"""The hashes that name files, artifacts and cached stages."""

from __future__ import annotations

import hashlib
import json
from collections.abc import Sequence
from pathlib import Path

from tensorsmith.progress import Advance, Progress, ignore

BLOCK_BYTES = 1 << 18
SLOW_BYTES = 1 << 28


def hash_file(path: Path, advance: Advance = ignore) -> str:
    digest = hashlib.sha256()
    with path.open("rb", buffering=0) as file:
        while block := file.read(BLOCK_BYTES):
            digest.update(block)
            advance(len(block))
    return digest.hexdigest()


def hash_files(paths: Sequence[Path], progress: Progress) -> dict[Path, str]:
    """It is a stage of its own only where it takes a while."""
    total = sum(path.stat().st_size for path in paths)
    with (progress if total > SLOW_BYTES else Progress()).stage("Hash the source", total) as advance:
        return {path: hash_file(path, advance) for path in paths}


def hash_json(content: object) -> str:
    """The sha256 of plain data, whatever the order of its keys."""
    return hashlib.sha256(json.dumps(content, sort_keys=True, separators=(",", ":")).encode()).hexdigest()
