"""Follows named sizes through the short integer vectors in which exporters compute shapes."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING

import numpy as np
import onnx_ir as ir

from tensorsmith.graph.builder import producer, required
from tensorsmith.passes.fuse.matching import constant
from tensorsmith.passes.fuse.shape_rules import slice_bounds
from tensorsmith.passes.fuse.symbols import Size, Symbols
from tensorsmith.signature import Array

if TYPE_CHECKING:
    from tensorsmith.passes.fuse.sizes import Sizes

LONGEST = 64
FOLLOWED = (
    "Shape",
    "Size",
    "Gather",
    "Slice",
    "Concat",
    "Identity",
    "Reshape",
    "Squeeze",
    "Unsqueeze",
    "Where",
)


def evaluate(sizes: Sizes, value: ir.Value) -> Array | None:
    dims = sizes.of(value)
    if value.dtype not in (ir.DataType.INT64, ir.DataType.BOOL) or dims is None or len(dims) > 1:
        return None
    if (array := constant(value, LONGEST)) is not None:
        return array.astype(object)
    node = producer(value, *FOLLOWED, *ELEMENTWISE)
    found = None if node is None else _evaluate_node(sizes, node)
    if found is None or any(each is None for each in found.flat) or found.size > LONGEST:
        return None
    return found.reshape(-1 if dims else ())


def _evaluate_node(sizes: Sizes, node: ir.Node) -> Array | None:
    if node.op_type in ("Shape", "Size"):
        if (dims := sizes.of(required(node, 0))) is None:
            return None
        span = slice(node.attributes.get_int("start"), node.attributes.get_int("end"))
        return np.array(dims[span] if node.op_type == "Shape" else sizes.symbols.product(dims), object)
    inputs = [each for value in node.inputs if (each := sizes.contents(value)) is not None]
    if len(inputs) < sum(value is not None for value in node.inputs):
        return None
    first = inputs[0]
    match node.op_type:
        case "Gather":
            inside = all(index in range(-first.size, first.size) for index in inputs[1].flat)
            return first[inputs[1].reshape(-1).astype(np.int64)] if inside else None
        case "Slice":
            match slice_bounds(sizes, node):
                case [(_, int(start), int(end))]:
                    return first[start:end]
            return None
        case "Concat":
            return np.concatenate(inputs)
        case "Where":
            return np.where(first.astype(bool), inputs[1], inputs[2])
        case name if name in ELEMENTWISE:
            return np.array(
                [ELEMENTWISE[name](sizes.symbols, *pair) for pair in np.broadcast(*inputs)], object
            )
    return first


def _negative(*sizes: Size) -> bool:
    return any(isinstance(size, int) and size < 0 for size in sizes)


def _add(symbols: Symbols, a: Size, b: Size) -> Size | None:
    if isinstance(a, int) and isinstance(b, int):
        return a + b
    if 0 in (a, b):
        return a or b
    return None if _negative(a, b) else symbols.named(("sum", *sorted((a, b), key=repr)))


def _multiply(symbols: Symbols, a: Size, b: Size) -> Size | None:
    return None if _negative(a, b) else symbols.product((a, b))


def _divide(symbols: Symbols, a: Size, b: Size) -> Size | None:
    return None if _negative(a, b) else symbols.quotient(a, b)


def _equal(symbols: Symbols, a: Size, b: Size) -> bool | None:
    decided = a == b or _negative(a, b) or (isinstance(a, int) and isinstance(b, int))
    return a == b if decided else None


ELEMENTWISE: dict[str, Callable[[Symbols, Size, Size], Size | None]] = {
    "Add": _add,
    "Mul": _multiply,
    "Div": _divide,
    "Equal": _equal,
}
