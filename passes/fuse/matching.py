"""Small questions about a node's neighbours, of which patterns are made."""

from __future__ import annotations

from collections.abc import Iterator

import onnx_ir as ir

from tensorsmith.graph.builder import required
from tensorsmith.graph.checking import SMALL_ELEMENTS
from tensorsmith.signature import Array

LARGEST_VECTOR = 1 << 20
"""A bias or a scale up to this size is read whole."""


def is_op(node: ir.Node, *op_types: str) -> bool:
    return node.domain == "" and node.op_type in op_types


def readers(value: ir.Value, *op_types: str) -> list[ir.Node]:
    """The nodes of these types that read `value` in its own graph."""
    return [node for node in value.consumers() if is_op(node, *op_types) and node.graph is value.graph]


def either_order(node: ir.Node) -> Iterator[tuple[ir.Value, ir.Value]]:
    yield required(node, 0), required(node, 1)
    yield required(node, 1), required(node, 0)


def partner(node: ir.Node, value: ir.Value) -> ir.Value:
    """The other operand of a binary node."""
    return required(node, 1 if node.inputs[0] is value else 0)


def stored(value: ir.Value | None) -> ir.TensorProtocol | None:
    """The contents of an initializer that no input can override."""
    return None if value is None or value.is_graph_input() else value.const_value


def constant(value: ir.Value | None, limit: int = SMALL_ELEMENTS) -> Array | None:
    tensor = stored(value)
    if tensor is None or tensor.size > limit or tensor.dtype == ir.DataType.STRING:
        return None
    return tensor.numpy()


def scalar(value: ir.Value | None) -> float | None:
    """A constant of one element. Its rank may still raise the rank of what it is combined with."""
    array = constant(value, 1)
    return float(array.item()) if array is not None and array.size == 1 else None


def reduced_axes(node: ir.Node, rank: int) -> list[int] | None:
    """The axes that a `Reduce…` node reduces, if they are constant."""
    given = constant(node.inputs[1]) if len(node.inputs) > 1 and node.inputs[1] is not None else ()
    if given is None:
        return None
    if len(given) == 0:
        return [] if node.attributes.get_int("noop_with_empty_axes", 0) else list(range(rank))
    return sorted(int(axis) + rank if axis < 0 else int(axis) for axis in given)


def permutation(node: ir.Node, rank: int) -> tuple[int, ...]:
    return tuple(node.attributes.get_ints("perm", range(rank)[::-1]))
