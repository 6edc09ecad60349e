"""How an embedding table's rows are stored. A row holds all that is needed to decode it.

| Format    | Tensor                  | One row of `dim` values, little-endian, unaligned      | Value          |
|-----------|-------------------------|--------------------------------------------------------|----------------|
| fp32      | float32 [rows, dim]     |                                                        |                |
| fp16      | float16 [rows, dim]     |                                                        |                |
| fp16+int8 | uint8 [rows, row bytes] | dim fp16 bases, dim int8 codes, fp32 scale             | base + code*s  |
| int8      | uint8 [rows, row bytes] | dim uint8 codes, fp32 scale, fp32 bias                 | code*s + bias  |
| int4      | uint8 [rows, row bytes] | ceil(dim/2) bytes of codes, fp16 scale, fp16 bias      | code*s + bias  |
| int2      | uint8 [rows, row bytes] | ceil(dim/4) bytes of codes, fp16 scale, fp16 bias      | code*s + bias  |
| by_use    | uint8 [rows, any width] | its format's place in `ROW_FORMATS`, the row, zeros    | its format's   |

Only the graph between passes pads `by_use` rows to one width. A target stores the rows of each format together.

Codes narrower than a byte are unsigned and fill it from its lowest bits.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, Literal, NamedTuple

import numpy as np
import onnx_ir as ir

from tensorsmith.dialect.packing import unpack_in_graph
from tensorsmith.dialect.table_layout import layout_of
from tensorsmith.dialect.table_order import Arrangement
from tensorsmith.graph.builder import Builder, tensor_of
from tensorsmith.graph.tensors import RowTensor, dims, map_rows

TableFormat = Literal["fp32", "fp16", "fp16+int8", "int8", "int4", "int2", "by_use"]

ROW_FORMATS: tuple[TableFormat, ...] = ("fp32", "fp16+int8", "fp16", "int8", "int4", "int2")
"""The formats that one row can have, from the widest."""

CODE_BITS: dict[TableFormat, int] = {"int8": 8, "int4": 4, "int2": 2}

MAP_TYPES = (ir.DataType.UINT8, ir.DataType.UINT16, ir.DataType.INT32, ir.DataType.INT64)


def row_layout(format: TableFormat, dim: int) -> np.dtype[Any]:
    """The fields of one row of a format that is stored as bytes."""
    if format == "fp16+int8":
        return np.dtype([("base", "<f2", (dim,)), ("codes", "i1", (dim,)), ("scale", "<f4", (1,))])
    bits = CODE_BITS[format]
    real = "<f4" if bits == 8 else "<f2"
    return np.dtype([("codes", "u1", (-(-dim * bits // 8),)), ("scale", real, (1,)), ("bias", real, (1,))])


def row_bytes(format: TableFormat, dim: int) -> int:
    """Of one of `ROW_FORMATS`."""
    return {"fp32": 4 * dim, "fp16": 2 * dim}.get(format) or row_layout(format, dim).itemsize


def gather_rows(build: Builder, table: ir.Value, format: TableFormat, dim: int, ids: ir.Value) -> ir.Value:
    """Standard operators for rows `ids` (a list) as float32. Only those rows are decoded."""

    def decode(part: ir.Value, format: TableFormat, positions: ir.Value) -> ir.Value:
        return _decode(build, part, format, dim, positions)

    return gather_through_map(build, table, format, dim, ids, decode, MAP_TYPES)


def gather_through_map(
    build: Builder,
    table: ir.Value,
    format: TableFormat,
    dim: int,
    ids: ir.Value,
    decode: Callable[[ir.Value, TableFormat, ir.Value], ir.Value],
    map_types: Sequence[ir.DataType],
) -> ir.Value:
    """`decode` gives rows of a weight in one of `ROW_FORMATS`. The map takes the first of `map_types` that fits.

    The map has an entry for each row, so it refuses the same ids as the table would. A table in one format and in
    the order of ids has none.
    """
    layout = layout_of(table)
    if format != "by_use" and (layout is None or not len(layout.order)):
        return decode(table, format, ids)
    parts, lookup = build.once(("parts", table), lambda: _store(build, table, format, dim, map_types))
    if lookup is None:
        return decode(parts[0].weight, parts[0].format, ids)
    positions = build.Cast(build.Gather(lookup, ids), to=ir.DataType.INT64)
    if len(parts) == 1:
        return decode(parts[0].weight, parts[0].format, positions)

    # Every part gives a row for every id, so that no size depends on the ids' values.
    found: list[ir.Value] = []
    zero = build.ints(0)
    for part in parts:
        own = build.Sub(positions, build.ints(part.first))
        held = build.And(build.GreaterOrEqual(own, zero), build.Less(own, build.ints(part.rows)))
        rows = decode(part.weight, part.format, build.Where(held, own, zero))
        found.append(build.Where(build.Unsqueeze(held, build.ints(1)), rows, found[-1]) if found else rows)
    return found[-1]


def field_of(table: ir.TensorProtocol, format: TableFormat, dim: int, name: str) -> RowTensor:
    """One of the fields of `row_layout`. Standard ONNX cannot read bytes as floats, so each is a weight of its own."""
    layout = row_layout(format, dim)
    return map_rows(
        table,
        lambda rows: np.ascontiguousarray(np.ascontiguousarray(rows).view(layout)[name][:, 0]),
        ir.DataType.from_numpy(layout[name].base),
        layout[name].shape,
    )


class _Part(NamedTuple):
    weight: ir.Value
    format: TableFormat
    first: int
    rows: int


def _store(
    build: Builder, table: ir.Value, format: TableFormat, dim: int, map_types: Sequence[ir.DataType]
) -> tuple[list[_Part], ir.Value | None]:
    tensor, layout = tensor_of(table), layout_of(table)
    formats = ROW_FORMATS if format == "by_use" else (format,)
    arranged = Arrangement(tensor, len(formats))
    parts: list[_Part] = []
    for tag, each in enumerate(formats):
        # A table of no rows keeps one part, which refuses every id.
        if arranged.sizes[tag] or (each == formats[-1] and not parts):
            rows = _without_tags(arranged.part(tag), each, dim) if format == "by_use" else arranged.part(tag)
            weight = build.weight(f"{table.name}.{each}", rows)
            parts.append(_Part(weight, each, arranged.firsts[tag], arranged.sizes[tag]))
    if len(parts) == 1 and (layout is None or not len(layout.order)):
        return parts, None
    dtype = next(each for each in map_types if dims(tensor)[0] - 1 <= np.iinfo(each.numpy()).max)
    return parts, build.weight(f"{table.name}.map", arranged.map(dtype))


def _without_tags(padded: RowTensor, format: TableFormat, dim: int) -> RowTensor:
    size = row_bytes(format, dim)
    dtype = {"fp32": ir.DataType.FLOAT, "fp16": ir.DataType.FLOAT16}.get(format, ir.DataType.UINT8)
    return map_rows(
        padded,
        lambda rows: np.ascontiguousarray(rows[:, 1 : 1 + size]).view(dtype.numpy()),
        dtype,
        [size * 8 // dtype.bitwidth],
    )


def _decode(build: Builder, table: ir.Value, format: TableFormat, dim: int, ids: ir.Value) -> ir.Value:
    if format == "fp32":
        return build.Gather(table, ids)
    if format == "fp16":
        return build.Cast(build.Gather(table, ids), to=ir.DataType.FLOAT)

    def weights() -> dict[str, ir.Value]:
        return {
            name: build.weight(f"{table.name}.{name}", field_of(tensor_of(table), format, dim, name))
            for name in row_layout(format, dim).names or ()
        }

    fields = {name: build.Gather(each, ids) for name, each in build.once(("fields", table), weights).items()}
    if format in ("int4", "int2"):
        fields["codes"] = unpack_in_graph(build, fields["codes"], CODE_BITS[format], dim)
    real = {name: build.Cast(field, to=ir.DataType.FLOAT) for name, field in fields.items()}
    return build.Add(build.Mul(real["codes"], real["scale"]), real["base" if "base" in real else "bias"])
