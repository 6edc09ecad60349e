"""Where a lookup's ids come from, which decides whether a negative one is an error or counts from the end."""

from __future__ import annotations

import numpy as np
import onnx_ir as ir

from tensorsmith.graph.builder import Builder, producer, required
from tensorsmith.passes.recognise.constants import constant

REARRANGING = (
    *("Identity", "Cast", "Reshape", "Flatten", "Squeeze", "Unsqueeze", "Transpose", "Expand", "Tile"),
    *("Slice", "Split", "Gather", "GatherElements", "GatherND", "SplitToSequence", "SequenceAt"),
)
"""Operators whose every element is an element of their first input."""


def origins(ids: ir.Value) -> list[ir.Value]:
    """The values whose elements `ids` are picked from."""
    while node := producer(ids, *REARRANGING):
        ids = required(node, 0)
    if node := producer(ids, "Concat"):
        return list(dict.fromkeys(origin for part in node.inputs if part for origin in origins(part)))
    return [ids]


def may_wrap(ids: ir.Value) -> bool:
    """Whether the model itself may make a negative id, which ONNX counts from the end of the table."""
    return not all(origin.is_graph_input() or _never_negative(origin) for origin in origins(ids))


def _never_negative(value: ir.Value) -> bool:
    if node := producer(value, "Range"):
        return _never_negative(required(node, 0)) and _never_negative(required(node, 2))
    if node := producer(value, "Mod"):
        return not node.attributes.get_int("fmod", 0) and _never_negative(required(node, 1))
    array = constant(value)
    return array is not None and bool((array >= 0).all())


def from_start(build: Builder, ids: ir.Value, rows: int) -> ir.Value:
    """`ids` as the dialect takes them."""
    if not may_wrap(ids):
        return ids
    wide = ids if ids.dtype == ir.DataType.INT64 else build.Cast(ids, to=ir.DataType.INT64)
    negative = build.Less(wide, build.constant(0, np.int64))
    counted = build.Where(negative, build.Add(wide, build.constant(rows, np.int64)), wide)
    counted.dtype, counted.shape = ir.DataType.INT64, ids.shape
    return counted


def source_inputs(ids: ir.Value) -> str:
    """The names of the model's inputs whose values reach `ids`."""
    seen, waiting = {ids}, [ids]
    while waiting:
        node = waiting.pop().producer()
        if node is not None and node.op_type not in ("Shape", "Size"):
            new = {value for value in node.inputs if value is not None} - seen
            seen |= new
            waiting += new
    return ", ".join(sorted(str(value.name) for value in seen if value.is_graph_input()))
