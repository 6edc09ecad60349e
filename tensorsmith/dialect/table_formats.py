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

from typing import Any, Literal

import numpy as np
import onnx_ir as ir

from tensorsmith.dialect.packing import unpack_in_graph
from tensorsmith.graph.builder import Builder, tensor_of
from tensorsmith.graph.tensors import map_rows

TableFormat = Literal["fp32", "fp16", "fp16+int8", "int8", "int4", "int2", "by_use"]

ROW_FORMATS: tuple[TableFormat, ...] = ("fp32", "fp16+int8", "fp16", "int8", "int4", "int2")
"""The formats that one row can have, from the widest."""

CODE_BITS: dict[TableFormat, int] = {"int8": 8, "int4": 4, "int2": 2}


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
    if format == "fp32":
        return build.Gather(table, ids)
    if format == "fp16":
        return build.Cast(build.Gather(table, ids), to=ir.DataType.FLOAT)

    fields = {name: build.Gather(field, ids) for name, field in _fields(build, table, format, dim).items()}
    if format in ("int4", "int2"):
        fields["codes"] = unpack_in_graph(build, fields["codes"], CODE_BITS[format], dim)
    real = {name: build.Cast(field, to=ir.DataType.FLOAT) for name, field in fields.items()}
    return build.Add(build.Mul(real["codes"], real["scale"]), real["base" if "base" in real else "bias"])


def _fields(build: Builder, table: ir.Value, format: TableFormat, dim: int) -> dict[str, ir.Value]:
    """Standard ONNX cannot read bytes as floats, so each field becomes a weight, once for each table."""
    layout = row_layout(format, dim)

    def field(name: str) -> ir.Value:
        tensor = map_rows(
            tensor_of(table),
            lambda rows: np.ascontiguousarray(np.ascontiguousarray(rows).view(layout)[name][:, 0]),
            ir.DataType.from_numpy(layout[name].base),
            layout[name].shape,
        )
        return build.weight(f"{table.name}.{name}", tensor)

    return build.once(("fields", table), lambda: {name: field(name) for name in layout.names or ()})
