"""The bytes that a target stores for a weight. A `by_use` table's own tensor is padded, and so says too much."""

from __future__ import annotations

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from tensorsmith.dialect import embedding_bag
from tensorsmith.dialect.table_formats import ROW_FORMATS, row_bytes
from tensorsmith.graph.builder import tensor_of
from tensorsmith.graph.tensors import chunks
from tensorsmith.signature import Array

KEY = "filling"
POINTS_IN_CHUNK = 256


class Filling(NamedTuple):
    """The first `rows[n]` rows take `bytes[n]`. Both start at 0, and end with the whole table's."""

    rows: Array
    bytes: Array


def stored_bytes(weights: Iterable[ir.Value]) -> int:
    return sum(
        int(known.bytes[-1]) if (known := filling(each)) else tensor_of(each).nbytes for each in weights
    )


def filling(table: ir.Value) -> Filling | None:
    """None unless it is a `by_use` table, which is read through once."""
    nodes = filter(embedding_bag.matches, table.consumers())
    lookups = (each for node in nodes for each in embedding_bag.read(node) if each.table is table)
    if (lookup := next(lookups, None)) is None or lookup.format != "by_use":
        return None
    tensor = tensor_of(table)
    known: tuple[object, Filling] | None = table.meta.get(KEY)
    if known is None or known[0] is not tensor:
        known = table.meta[KEY] = tensor, _measure(tensor, lookup.dim)
    return known[1]


def _measure(tensor: ir.TensorProtocol, dim: int) -> Filling:
    widths = np.array([row_bytes(format, dim) for format in ROW_FORMATS])
    rows, sizes = [np.zeros(1, np.int64)], [np.zeros(1, np.int64)]
    for chunk in (each for each in chunks(tensor) if len(each)):
        ends = np.unique(np.linspace(1, len(chunk), POINTS_IN_CHUNK, dtype=np.int64))
        sizes.append(sizes[-1][-1] + np.cumsum(widths[chunk[:, 0]])[ends - 1])
        rows.append(rows[-1][-1] + ends)
    return Filling(np.concatenate(rows), np.concatenate(sizes))
