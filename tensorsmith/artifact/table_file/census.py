"""Counts a table's rows by format and by place, which is all that the sizes of its file depend on."""

from __future__ import annotations

from collections.abc import Iterable, Iterator

import numpy as np
import onnx_ir as ir

from tensorsmith.artifact.table_file.geometry import Geometry
from tensorsmith.dialect.table_formats import ROW_FORMATS, TableFormat
from tensorsmith.dialect.table_layout import Layout, PlacedTensor
from tensorsmith.graph.tensors import chunks, dims
from tensorsmith.signature import Array


def stored_bytes(table: ir.TensorProtocol, format: TableFormat, dim: int) -> int:
    """The size of the table's file, with its map and checksums."""
    return geometry_of(table, format, dim).stored_bytes


def resident_bytes(table: ir.TensorProtocol, format: TableFormat, dim: int) -> int:
    """All that the open table adds to a process. To try many layouts, make each one's `Geometry` instead."""
    return geometry_of(table, format, dim).resident_bytes


def geometry_of(table: ir.TensorProtocol, format: TableFormat, dim: int) -> Geometry:
    """Reads a `by_use` table through once, and any other not at all."""
    layout = layout_or_plain(table)
    if format == "by_use":
        return count_mixed((chunk[:, 0] for chunk in chunks(table)), layout, dim)[0]
    return Geometry(
        dim,
        rows={format: dims(table)[0]},
        ordered={format: len(layout.order)},
        pinned=None if layout.pinned is None else {format: layout.pinned},
        cached=layout.cached,
        interleaved=layout.interleaved,
    )


def layout_or_plain(table: ir.TensorProtocol) -> Layout:
    return table.layout if isinstance(table, PlacedTensor) else Layout(np.empty(0, np.int64))


def count_mixed(tags: Iterable[Array], layout: Layout, dim: int) -> tuple[Geometry, Array]:
    """From the tags of all rows, a run at a time. Also gives the tags of `layout.order`."""
    order = Order(layout.order)
    ordered = np.empty(len(layout.order), np.uint8)
    rows, pinned = np.zeros((2, len(ROW_FORMATS)), np.int64)
    left = max(0, (layout.pinned or 0) - len(ordered))
    for run, named, places in order.through(tags):
        ordered[places] = run[named]
        rows += _count(run)
        if left:
            others = np.delete(run, named)[:left]
            pinned += _count(others)
            left -= len(others)
    pinned += _count(ordered[: layout.pinned])

    def by_format(counts: Array) -> dict[TableFormat, int]:
        return dict(zip(ROW_FORMATS, counts.tolist(), strict=True))

    held = by_format(pinned) if layout.tiered else None
    geometry = Geometry(
        dim, by_format(rows), by_format(_count(ordered)), held, layout.cached, layout.interleaved
    )
    return geometry, ordered


class Order:
    """A layout's order, for one who meets rows in the order of ids."""

    def __init__(self, order: Array) -> None:
        self._places = np.argsort(order)
        self._ids = order[self._places].astype(np.int64, copy=False)

    def within(self, start: int, stop: int) -> tuple[Array, Array]:
        """The rows of `start:stop` that it names, counted from `start`, and the place of each in it."""
        first, last = np.searchsorted(self._ids, [start, stop])
        return self._ids[first:last] - start, self._places[first:last]

    def through(self, runs: Iterable[Array]) -> Iterator[tuple[Array, Array, Array]]:
        start = 0
        for run in runs:
            yield run, *self.within(start, start + len(run))
            start += len(run)


def _count(tags: Array) -> Array:
    return np.bincount(tags, minlength=len(ROW_FORMATS))
