"""Reads embedding tables into huge pages, where a random row costs fewer misses in the address cache."""

from __future__ import annotations

import hashlib
import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from tensorsmith.artifact.manifest import REPAIR, TableRecord
from tensorsmith.errors import ArtifactError
from tensorsmith.runtime.tables.pages import HUGE_PAGE, has_huge_pages
from tensorsmith.runtime.tables.sharing import Region, shared_memory
from tensorsmith.signature import Array

SMALLEST_BYTES = 4 * HUGE_PAGE
MOST_BYTES = 1 << 30
"""Beyond this, tables stay mapped from their file: they load at once, and only rows in use are resident."""
CHUNK_BYTES = 256 << 10


class Copies(dict[str, Array]):
    def __init__(self) -> None:
        self.figures: dict[str, dict[str, Any]] = {}
        """For `copied_tables` in `stats`."""


def read_into_huge_pages(path: Path, tables: Sequence[TableRecord]) -> Copies:
    """The tables that gain from it, by name. There are none on a system without transparent huge pages."""
    copies, left = Copies(), MOST_BYTES
    for table in tables if has_huge_pages() else ():
        size = math.prod(table.shape) * np.dtype(table.dtype).itemsize
        if SMALLEST_BYTES <= size <= left:
            left -= size
            with path.open("rb") as file:
                region = _copy(file, table.offset, size)
            copies[table.name] = np.frombuffer(region.view, table.dtype).reshape(table.shape)
            copies.figures[table.name] = region.figures()
    return copies


def _copy(file: BinaryIO, offset: int, size: int) -> Region:
    """Another process's copy is taken only if it equals the file in every byte, so its first rows do as a key."""

    def read(start: int) -> bytes:
        file.seek(offset + start)
        wanted = min(CHUNK_BYTES, size - start)
        if len(chunk := file.read(wanted)) != wanted:
            raise ArtifactError(f"{file.name} was cut short while it was being loaded. {REPAIR}")
        return chunk

    def fill(view: memoryview) -> None:
        for start in range(0, size, CHUNK_BYTES):
            view[start : start + CHUNK_BYTES] = read(start)

    def check(view: memoryview) -> bool:
        # Views compare an element at a time, and bytes at the speed of memory.
        return all(
            view[start : start + CHUNK_BYTES].tobytes() == read(start)
            for start in range(0, size, CHUNK_BYTES)
        )

    return shared_memory(hashlib.sha256(read(0)).hexdigest(), size, fill, check, huge_first=True)
