"""A table as standard operators hold it: the rows of each tag together, and a map from ids to their positions.

Within a tag, the rows that a layout's order names come first. The others follow in the order of ids.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import partial

import numpy as np
import onnx_ir as ir

from tensorsmith.dialect.table_layout import PlacedTensor
from tensorsmith.graph.tensors import CHUNK_ELEMENTS, RowTensor, dims, read_rows, take_rows
from tensorsmith.signature import Array

BAND_ROWS = 1 << 14
"""Only one count is kept for each tag in this many rows. Positions within a band are worked out again."""


class TaggedTensor(RowTensor):
    """`by_use` rows whose tags are known without encoding them."""

    def __init__(
        self,
        rows: Callable[[int, int], Array],
        take: Callable[[Array], Array],
        tags: Callable[[int, int], Array],
        shape: tuple[int, int],
    ) -> None:
        super().__init__(rows, ir.DataType.UINT8, shape, take=take)
        self.tags = tags


def _read_tags(table: ir.TensorProtocol, start: int, stop: int) -> Array:
    """Of rows `start:stop` of a `by_use` table."""
    if isinstance(table, TaggedTensor):
        return table.tags(start, stop)
    step = max(1, CHUNK_ELEMENTS // dims(table)[1])
    runs = [read_rows(table, at, min(at + step, stop))[:, 0].copy() for at in range(start, stop, step)]
    return np.concatenate([np.empty(0, np.uint8), *runs])


def tags_in_runs(table: ir.TensorProtocol) -> Iterator[Array]:
    """Of all the rows of a `by_use` table, in the order of ids."""
    table, count = table.source if isinstance(table, PlacedTensor) else table, dims(table)[0]
    for start in range(0, count, CHUNK_ELEMENTS):
        yield _read_tags(table, start, min(start + CHUNK_ELEMENTS, count))


class Arrangement:
    """It reads the tags once and no row. Its memory follows the order's length and not the table's."""

    def __init__(self, table: ir.TensorProtocol, kinds: int) -> None:
        """With one kind of row, `table` has no tags."""
        self._kinds, self._count = kinds, dims(table)[0]
        self._table = table.source if isinstance(table, PlacedTensor) else table
        self._order = table.layout.order if isinstance(table, PlacedTensor) else np.empty(0, np.int64)
        self._places = np.argsort(self._order)
        self._ascending = self._order[self._places].astype(np.int64, copy=False)

        order_tags = np.empty(len(self._order), np.uint8)
        self._before = np.zeros((-(-self._count // BAND_ROWS) + 1, kinds), np.int64)
        """For each band and tag, the rows outside the order in all earlier bands."""
        for band in range(len(self._before) - 1):
            tags, named, places = self._band(band)
            order_tags[places] = tags[named]
            self._before[band + 1] = self._before[band] + np.bincount(np.delete(tags, named), minlength=kinds)
        self._heads = [np.flatnonzero(order_tags == tag) for tag in range(kinds)]
        """For each tag, the places of its rows in the order."""
        self.sizes: list[int] = (self._before[-1] + [len(head) for head in self._heads]).tolist()
        self.firsts: list[int] = np.cumsum([0, *self.sizes[:-1]]).tolist()

    def part(self, tag: int) -> RowTensor:
        """The rows of one tag, as they are in the table."""
        shape = self.sizes[tag], dims(self._table)[1]
        return RowTensor(partial(self._part_rows, tag), self._table.dtype, shape)

    def map(self, dtype: ir.DataType) -> RowTensor:
        """Each id's position in the parts, if they lay end to end."""

        def rows(start: int, stop: int) -> Array:
            bands = range(start // BAND_ROWS, -(-stop // BAND_ROWS))
            positions = np.concatenate([np.empty(0, np.int64), *map(self._positions, bands)])
            return positions[start % BAND_ROWS :][: stop - start].astype(dtype.numpy())

        return RowTensor(rows, dtype, (self._count,))

    def _band(self, band: int) -> tuple[Array, Array, Array]:
        """Its tags, those of its rows that the order names, and their places in the order."""
        start, stop = band * BAND_ROWS, min((band + 1) * BAND_ROWS, self._count)
        tags = _read_tags(self._table, start, stop) if self._kinds > 1 else np.zeros(stop - start, np.uint8)
        first, end = np.searchsorted(self._ascending, [start, stop])
        return tags, self._ascending[first:end] - start, self._places[first:end]

    def _positions(self, band: int) -> Array:
        tags, named, places = self._band(band)
        positions = np.empty(len(tags), np.int64)
        for tag, (first, head) in enumerate(zip(self.firsts, self._heads, strict=True)):
            others, own = _others(tags, named, tag), tags[named] == tag
            positions[others] = first + len(head) + self._before[band, tag] + np.arange(len(others))
            positions[named[own]] = first + np.searchsorted(head, places[own])
        return positions

    def _part_rows(self, tag: int, start: int, stop: int) -> Array:
        head, before = self._heads[tag], self._before[:, tag]
        ids = [self._order[head[start:stop]].astype(np.int64)]
        rank, end = max(0, start - len(head)), stop - len(head)
        while rank < end:
            band = int(np.searchsorted(before, rank, side="right")) - 1
            others = _others(*self._band(band)[:2], tag)[rank - before[band] : end - before[band]]
            ids.append(others + band * BAND_ROWS)
            rank += len(others)
        return take_rows(self._table, np.concatenate(ids))


def _others(tags: Array, named: Array, tag: int) -> Array:
    wanted = tags == tag
    wanted[named] = False
    return np.flatnonzero(wanted)
