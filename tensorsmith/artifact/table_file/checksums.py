"""The quick checksums of a table file. runtime/kernels/tables/checksum.cc is the reader's half.

They catch accidents, and need nothing but multiplications, which NumPy and every CPU's vectors have.
"""

from __future__ import annotations

from collections.abc import Iterable

import numpy as np

from tensorsmith.artifact.table_file.geometry import CHECKSUM_BYTES, PAGE
from tensorsmith.signature import Array

GOLDEN = np.uint64(0x9E3779B97F4A7C15)
PAGE_WORDS = PAGE // 4


def mix(values: Array) -> Array:
    values = (values ^ (values >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    values = (values ^ (values >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    mixed: Array = values ^ (values >> np.uint64(31))
    return mixed


FACTORS = mix(np.arange(1, PAGE_WORDS + 1, dtype=np.uint64) * GOLDEN) & np.uint64(0xFFFFFFFF) | np.uint64(1)


def digest(parts: Iterable[bytes]) -> int:
    """Of `parts` end to end. All but the last are whole pages, and that is whole words."""
    total = pages = 0
    for part in parts:
        words = np.frombuffer(part.ljust(len(part) + -len(part) % PAGE, b"\0"), "<u4").reshape(-1, PAGE_WORDS)
        total += int(_of_pages(words, np.arange(pages, pages + len(words), dtype=np.uint64)).sum())
        pages += len(words)
    return total % (1 << 64)


def seal(blocks: Array, offsets: Array) -> int:
    """Sets the last bytes of each block to its checksum, and gives the key that they were made with.

    The key follows from all these blocks, so one from another version of the table passes only if all are the same.
    """
    words = blocks.view("<u4")
    contents = words[:, : -CHECKSUM_BYTES // 4]
    digests = np.zeros(len(words), np.uint64)
    for page, first in enumerate(range(0, contents.shape[1], PAGE_WORDS)):
        digests += _of_pages(contents[:, first : first + PAGE_WORDS], np.array([page], np.uint64))
    placed = mix(digests + offsets.astype(np.uint64) * GOLDEN)
    key = placed.sum() >> np.uint64(32)
    words[:, -1] = mix(placed + key).astype(np.uint32)
    return int(key)


def _of_pages(words: Array, numbers: Array) -> Array:
    return mix(words.astype(np.uint64) @ FACTORS[: words.shape[1]] + (numbers + np.uint64(1)) * GOLDEN)
