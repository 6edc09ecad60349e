"""Writes the map and the sections of a table file, from rows that arrive in the order of ids."""

from __future__ import annotations

from collections.abc import Callable
from typing import BinaryIO

import numpy as np

from tensorsmith.artifact.table_file.checksums import seal
from tensorsmith.artifact.table_file.geometry import (
    CHECKSUM_BYTES,
    STRIP_BYTES,
    STRIP_ROWS,
    Geometry,
    Section,
    divide_up,
    round_up,
)
from tensorsmith.signature import Array

BUCKET_BYTES = 32 << 20
"""How many bytes of ordered rows are put in their order at once."""


class Units:
    """Passes items on to `put`, with the number of the first, in whole multiples of `unit` until the last."""

    def __init__(self, unit: int, put: Callable[[int, Array], None], first: int = 0) -> None:
        self._unit, self._put, self._first = unit, put, first
        self._left: Array | None = None

    def add(self, items: Array) -> None:
        if self._left is not None:
            items = np.concatenate([self._left, items])
        whole = len(items) - len(items) % self._unit
        if whole:
            self._put(self._first, items[:whole])
        self._first += whole
        self._left = items[whole:].copy() if whole < len(items) else None

    def finish(self) -> None:
        if self._left is not None:
            self._put(self._first, self._left)


class MapWriter:
    def __init__(self, file: BinaryIO, geometry: Geometry) -> None:
        self._file, self._geometry, self._rank = file, geometry, 0
        self._bits, self._positions = Units(64, self._put_bits), Units(8, self._put_positions)

    def add(self, positions: Array) -> None:
        """Those of the next rows."""
        if self._geometry.listed:
            listed = positions < self._geometry.listed
            self._bits.add(listed)
            self._positions.add(positions[listed])

    def finish(self) -> None:
        self._bits.finish()
        self._positions.finish()

    def _put_bits(self, first: int, listed: Array) -> None:
        bits = _padded(listed, round_up(len(listed), 64)).reshape(-1, 64)
        counts = bits.sum(axis=1)
        entries = np.empty((len(bits), 2), "<u8")
        entries[:, :1] = np.packbits(bits, axis=1, bitorder="little").view("<u8")
        entries[:, 1] = self._rank + np.cumsum(counts) - counts
        self._rank += int(counts.sum())
        _write(self._file, self._geometry.bitmap_at + first // 64 * 16, entries)

    def _put_positions(self, first: int, positions: Array) -> None:
        width = self._geometry.position_bits
        as_bytes = positions.astype("<u8").view(np.uint8).reshape(-1, 8)
        bits = np.unpackbits(as_bytes, axis=1, count=width, bitorder="little")
        _write(
            self._file, self._geometry.positions_at + first * width // 8, np.packbits(bits, bitorder="little")
        )


class SectionWriter:
    """Ordered rows wait in `scratch`, each in the bucket of its place, so that no write is of a single row."""

    def __init__(self, file: BinaryIO, scratch: BinaryIO, section: Section, ordered: int) -> None:
        self._file, self._scratch, self._section = file, scratch, section
        extent = section.extent_rows
        self._waiting = min(section.rows, round_up(ordered, extent))
        self._record = np.dtype([("index", np.int64), ("row", np.uint8, (section.row_bytes,))])
        self._bucket_rows = round_up(divide_up(BUCKET_BYTES, self._record.itemsize), extent)
        self._ends = list(range(0, self._waiting, self._bucket_rows))
        self._rest = Units(extent, self._put, self._waiting)

    def add(self, indices: Array, rows: Array) -> None:
        """Indices count within the section. Those past the ordered ones come one after another."""
        early = np.flatnonzero(indices < self._waiting)
        self._rest.add(np.delete(rows, early, axis=0) if len(early) else rows)
        early = early[np.argsort(indices[early])]
        records = np.empty(len(early), self._record)
        records["index"], records["row"] = indices[early], rows[early]
        buckets, starts = np.unique(indices[early] // self._bucket_rows, return_index=True)
        for bucket, part in zip(buckets.tolist(), np.split(records, starts)[1:], strict=True):
            _write(self._scratch, self._ends[bucket] * self._record.itemsize, part)
            self._ends[bucket] += len(part)

    def finish(self) -> None:
        self._rest.finish()
        for bucket, end in enumerate(self._ends):
            first = bucket * self._bucket_rows
            self._scratch.seek(first * self._record.itemsize)
            records = np.frombuffer(self._scratch.read((end - first) * self._record.itemsize), self._record)
            rows = np.empty_like(records["row"])
            rows[records["index"] - first] = records["row"]
            self._put(first, rows)

    def _put(self, first: int, rows: Array) -> None:
        """`first` begins an extent."""
        section = self._section
        if first < section.pinned:
            pinned = rows[: section.pinned - first]
            at = section.pool_at + first * section.pinned_row_bytes
            _write(self._file, at, _in_strips(pinned) if section.interleaved else pinned)
        for start in range(0, len(rows), section.extent_rows):
            extent = rows[start : start + section.extent_rows]
            if first + start + len(extent) > section.pinned:
                self._put_cold((first + start) // section.block_rows, extent)

    def _put_cold(self, first_block: int, rows: Array) -> None:
        section = self._section
        count, size = divide_up(len(rows), section.block_rows), section.block_rows * section.row_bytes
        blocks = np.zeros((round_up(count, section.page_blocks), section.block_bytes), np.uint8)
        blocks[:count, :size] = _padded(rows, count * section.block_rows).reshape(count, size)
        skipped = max(0, section.cold_blocks.start - first_block)
        page, place = np.divmod(np.arange(skipped, count), section.page_blocks)
        within = page * section.page_bytes + place * section.block_bytes
        origin = section.block_at(first_block)
        key = seal(blocks[skipped:count], origin + within)
        at = section.keys_at + CHECKSUM_BYTES * (first_block // section.extent_blocks)
        _write(self._file, at, np.array([key], "<u4"))

        pages = np.zeros((len(blocks) // section.page_blocks, section.page_bytes), np.uint8)
        pages[:, : section.page_blocks * section.block_bytes] = blocks.reshape(len(pages), -1)
        start, end = int(within[0]), int(within[-1]) + section.block_bytes
        _write(self._file, origin + start, pages.reshape(-1)[start:end])


def _in_strips(rows: Array) -> Array:
    whole = np.pad(rows, [(0, -len(rows) % STRIP_ROWS), (0, -rows.shape[1] % STRIP_BYTES)])
    return whole.reshape(len(whole) // STRIP_ROWS, STRIP_ROWS, -1, STRIP_BYTES).transpose(0, 2, 1, 3)


def _padded(items: Array, count: int) -> Array:
    if count == len(items):
        return items
    return np.concatenate([items, np.zeros((count - len(items), *items.shape[1:]), items.dtype)])


def _write(file: BinaryIO, offset: int, content: Array) -> None:
    file.seek(offset)
    file.write(np.ascontiguousarray(content).reshape(-1).view(np.uint8).data)
