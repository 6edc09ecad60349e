"""Reads rows of a narrow table on a GPU, where a weight of bytes cannot be gathered.

Codes lie in int32 words, from the lowest bits. The words are gathered and then taken apart by division, so the
table keeps its size and only the wanted rows are decoded. Rows that do not fill whole words are stored in runs of
two or four that do.
"""

from __future__ import annotations

import math
from functools import partial

import numpy as np
import onnx_ir as ir

from tensorsmith.dialect.table_formats import CODE_BITS, TableFormat, field_of, gather_through_map
from tensorsmith.graph.builder import Builder, tensor_of
from tensorsmith.graph.tensors import RowTensor, dims, read_rows
from tensorsmith.signature import Array
from tensorsmith.targets.gpu.wide import WideBuilder

WORD_BYTES = 4
FLOAT, INT32 = ir.DataType.FLOAT, ir.DataType.INT32


def gather_rows(build: Builder, table: ir.Value, format: TableFormat, dim: int, ids: ir.Value) -> ir.Value:
    """Rows `ids`, a list, as float32."""

    def decode(part: ir.Value, format: TableFormat, positions: ir.Value) -> ir.Value:
        return _decode(build, part, format, dim, positions)

    # TensorRT would widen a narrower map.
    return gather_through_map(WideBuilder(build), table, format, dim, ids, decode, (INT32, ir.DataType.INT64))


def _decode(build: Builder, table: ir.Value, format: TableFormat, dim: int, ids: ir.Value) -> ir.Value:
    if format == "fp32":
        return build.Gather(table, ids)
    if format == "fp16":
        return build.Cast(build.Gather(table, ids), to=FLOAT)

    wide, field = WideBuilder(build), partial(field_of, tensor_of(table), format, dim)

    def real(name: str) -> ir.Value:
        weight = build.once((table, name), lambda: build.weight(f"{table.name}.{name}", field(name)))
        return wide.Cast(wide.Gather(weight, ids), to=FLOAT)

    words = build.once(
        (table, "codes"), lambda: build.weight(f"{table.name}.codes", as_words(field("codes")))
    )
    signed = format == "fp16+int8"
    codes = gather_codes(build, words, ids, 8 if signed else CODE_BITS[format], dim, signed=signed)
    return wide.Add(wide.Mul(wide.Cast(codes, to=FLOAT), real("scale")), real("base" if signed else "bias"))


def as_words(codes: ir.TensorProtocol) -> RowTensor:
    """A matrix of bytes as int32 `[runs, words]`. The last run is filled with zeros."""
    count, width = dims(codes)
    run = _run(width)

    def rows(start: int, stop: int) -> Array:
        whole = np.zeros(((stop - start) * run, width), np.uint8)
        found = read_rows(codes, min(start * run, count), min(stop * run, count))
        whole[: len(found)] = found.view(np.uint8)
        return whole.reshape(stop - start, run * width).view("<i4")

    return RowTensor(rows, INT32, (-(-count // run), run * width // WORD_BYTES), cost=run * width)


def gather_codes(
    build: Builder, words: ir.Value, ids: ir.Value, bits: int, count: int, *, signed: bool = False
) -> ir.Value:
    """int32 `[ids, count]`: the codes of those rows of the matrix that `as_words` was given."""
    width = -(-count * bits // 8)
    run, stored = _run(width), width * 8 // bits
    if run == 1:
        codes = build.Flatten(_unpack(build, build.Gather(words, ids), bits))
    else:
        size = build.ints(run)
        runs = build.Flatten(_unpack(build, build.Gather(words, build.Div(ids, size)), bits))
        first = build.Mul(build.Unsqueeze(build.Mod(ids, size), build.ints(1)), build.ints(stored))
        codes = build.GatherElements(runs, build.Add(first, build.ints(*range(stored))), axis=1)
    if stored > count:
        codes = build.Slice(codes, build.ints(0), build.ints(count), build.ints(1))
    if not signed:
        return codes
    positive = build.Less(codes, build.constant(1 << (bits - 1), np.int32))
    return build.Where(positive, codes, build.Sub(codes, build.constant(1 << bits, np.int32)))


def _run(width: int) -> int:
    return WORD_BYTES // math.gcd(width, WORD_BYTES)


def _unpack(build: Builder, words: ir.Value, bits: int) -> ir.Value:
    """Adds an axis for each word's unsigned codes. Division would round a negative word the wrong way."""
    shifts = np.arange(0, 8 * WORD_BYTES, bits)
    words, zero = build.Unsqueeze(words, build.ints(2)), build.constant(0, np.int32)
    negative = build.Less(words, zero)
    low = build.Sub(words, build.Where(negative, build.constant(np.iinfo(np.int32).min, np.int32), zero))
    codes = build.Mod(
        build.Div(low, build.constant(1 << shifts, np.int32)), build.constant(1 << bits, np.int32)
    )
    top_bit = build.constant((shifts == shifts[-1]) << (bits - 1), np.int32)
    return build.Add(codes, build.Where(negative, top_bit, zero))
