"""Reads embedding tables into huge pages, where a random row costs fewer misses in the address cache."""

from __future__ import annotations

import math
import mmap
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from tensorsmith.artifact.manifest import REPAIR, TableRecord
from tensorsmith.errors import ArtifactError
from tensorsmith.signature import Array

HUGE_PAGE = 2 << 20
SMALLEST_BYTES = 4 * HUGE_PAGE
MOST_BYTES = 1 << 30
"""Beyond this, tables stay mapped from their file: they load at once, and only rows in use are resident."""
SETTING = Path("/sys/kernel/mm/transparent_hugepage/enabled")


def read_into_huge_pages(path: Path, tables: Sequence[TableRecord]) -> dict[str, Array]:
    """The tables that gain from it, by name. There are none on a system without transparent huge pages."""
    if not SETTING.exists() or "[never]" in SETTING.read_text():
        return {}
    arrays, left = {}, MOST_BYTES
    for table in tables:
        size = math.prod(table.shape) * np.dtype(table.dtype).itemsize
        if not SMALLEST_BYTES <= size <= left:
            continue
        left -= size
        memory = mmap.mmap(-1, size + HUGE_PAGE, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
        memory.madvise(mmap.MADV_HUGEPAGE)
        whole = np.frombuffer(memory, np.uint8)
        aligned = whole[-whole.ctypes.data % HUGE_PAGE :][:size]
        with path.open("rb") as file:
            file.seek(table.offset)
            if file.readinto(aligned.data) != size:
                raise ArtifactError(f"{path} was cut short while it was being loaded. {REPAIR}")
        arrays[table.name] = aligned.view(table.dtype).reshape(table.shape)
    return arrays
