"""Measures a `by_use` table for its plan, and then encodes it by that plan."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import numpy as np
import onnx_ir as ir

from tensorsmith.dialect.embedding_bag import Lookup
from tensorsmith.dialect.table_formats import ROW_FORMATS, TableFormat, row_bytes
from tensorsmith.dialect.table_order import TaggedTensor
from tensorsmith.graph.builder import Builder, tensor_of
from tensorsmith.graph.tensors import CHUNK_ELEMENTS, RowTensor, dims, map_rows, read_rows, take_rows
from tensorsmith.passes.place_tables.use import Use
from tensorsmith.passes.quantize_tables.by_use import Demand, Mix
from tensorsmith.passes.quantize_tables.rows import encode
from tensorsmith.signature import Array

OFFSET_SHARE = 1e-6
"""A row's offset is rounded to fp16, which harms as much as a variance of this share of its square."""
POOLED_POWERS = {"mean": 2, "max": 1}
"""In a bag of `n`, a row's squared error reaches the result divided by `n` to this power."""


def measure(name: str, readers: Sequence[Lookup], use: Use) -> Demand:
    table = tensor_of(readers[0].table)
    rows, dim = dims(table)

    def spreads() -> Iterator[Array]:
        step = max(1, CHUNK_ELEMENTS // dim)
        for start in range(0, len(use.rows), step):
            seen = take_rows(table, use.rows[start : start + step])
            yield seen.var(axis=1) + OFFSET_SHARE * np.square(seen.mean(axis=1))

    bag = len(use.bags.ids) / len(use.bags) if len(use.bags) else 1.0
    weight = bag ** -min(POOLED_POWERS.get(each.pooling, 0) for each in readers)
    return Demand(name, rows, dim, use, np.concatenate([np.empty(0), *spreads()]), weight)


class MixedTable:
    """`tensor` pads its rows as they are read. What it reads them from is compact: all rows in the narrowest format,
    and the few wider ones again.
    """

    def __init__(self, source: ir.TensorProtocol, mix: Mix) -> None:
        self.mix, self._source = mix, source
        rows, self._dim = dims(source)
        self._width = 1 + max(row_bytes(each.format, self._dim) for each in mix.breakdown.formats)
        narrow_row = [row_bytes(mix.floor, self._dim)]
        narrow = map_rows(source, lambda rows: _as_bytes(rows, mix.floor), ir.DataType.UINT8, narrow_row)
        wide = RowTensor(self._encode_wide, ir.DataType.UINT8, (len(mix.ids), self._width))
        self._narrow, self._wide = ir.Value(const_value=narrow), ir.Value(const_value=wide)
        self.tensor = TaggedTensor(self._rows, self._take, self._tags, (rows, self._width))

    def offer_parts(self, build: Builder) -> None:
        """Makes the compact parts weights that no node reads, so that a spill writes them and not `tensor`."""
        self._narrow = build.weight("narrow rows", tensor_of(self._narrow))
        self._wide = build.weight("wide rows", tensor_of(self._wide))

    def _tags(self, start: int, stop: int) -> Array:
        tags = np.full(stop - start, ROW_FORMATS.index(self.mix.floor), np.uint8)
        first, end = np.searchsorted(self.mix.ids, [start, stop])
        tags[self.mix.ids[first:end] - start] = self.mix.tags[first:end]
        return tags

    def _rows(self, start: int, stop: int) -> Array:
        rows = self._padded(read_rows(tensor_of(self._narrow), start, stop))
        first, end = np.searchsorted(self.mix.ids, [start, stop]).tolist()
        if first < end:
            rows[self.mix.ids[first:end] - start] = read_rows(tensor_of(self._wide), first, end)
        return rows

    def _take(self, ids: Array) -> Array:
        places = np.searchsorted(self.mix.ids, ids)
        wide = places < np.searchsorted(self.mix.ids, ids, side="right")
        rows = np.empty((len(ids), self._width), np.uint8)
        rows[wide] = take_rows(tensor_of(self._wide), places[wide])
        rows[~wide] = self._padded(take_rows(tensor_of(self._narrow), ids[~wide]))
        return rows

    def _padded(self, narrow: Array) -> Array:
        rows = np.zeros((len(narrow), self._width), np.uint8)
        rows[:, 0], rows[:, 1 : 1 + narrow.shape[1]] = ROW_FORMATS.index(self.mix.floor), narrow
        return rows

    def _encode_wide(self, first: int, end: int) -> Array:
        values, tags = take_rows(self._source, self.mix.ids[first:end]), self.mix.tags[first:end]
        rows = np.zeros((end - first, self._width), np.uint8)
        rows[:, 0] = tags
        for tag in np.unique(tags):
            encoded = _as_bytes(values[tags == tag], ROW_FORMATS[tag])
            rows[tags == tag, 1 : 1 + encoded.shape[1]] = encoded
        return rows


def _as_bytes(rows: Array, format: TableFormat) -> Array:
    return rows.astype("<f2", order="C").view(np.uint8) if format == "fp16" else encode(rows, format)
