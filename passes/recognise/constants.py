"""Small values that no input affects, such as the bounds of a slice, even where nodes compute them."""

from __future__ import annotations

import numpy as np
import onnx_ir as ir

from tensorsmith.graph.builder import required
from tensorsmith.signature import Array

ARITHMETIC = frozenset(
    {
        "Constant",
        "Identity",
        "Cast",
        "CastLike",
        "Reshape",
        "Squeeze",
        "Unsqueeze",
        "Concat",
        "Gather",
        "Slice",
    }
    | {"Add", "Sub", "Mul", "Div", "Neg", "Range", "ReduceProd"}
)
LARGEST = 1 << 20


def producer(value: ir.Value | None, *op_types: str) -> ir.Node | None:
    """The node that computes `value`, if it is one of these standard operators."""
    node = None if value is None else value.producer()
    return node if node is not None and node.domain == "" and node.op_type in op_types else None


def constant(value: ir.Value | None, depth: int = 16) -> Array | None:
    if value is None or value.is_graph_input() or depth == 0:
        return None
    if (tensor := ir.convenience.get_const_tensor(value)) is not None:
        return tensor.numpy() if tensor.size <= LARGEST else None
    if node := producer(value, "Shape"):
        sizes = measured(node)
        fixed = sizes is not None and all(isinstance(size, int) for size in sizes)
        return np.array(sizes, np.int64) if fixed else None
    if not (node := producer(value, *ARITHMETIC)):
        return None
    feeds = {}
    for each in filter(None, node.inputs):
        if (array := constant(each, depth - 1)) is None:
            return None
        feeds[each.name] = array
    from onnx.reference import ReferenceEvaluator  # Slow to import, and few graphs get this far.

    return np.asarray(ReferenceEvaluator(ir.serde.serialize_node(node)).run(None, feeds)[0])  # type: ignore


def measured(shape_node: ir.Node) -> tuple[int | ir.SymbolicDim, ...] | None:
    """The sizes that a `Shape` node gives, as far as they are declared."""
    shape, attributes = required(shape_node, 0).shape, shape_node.attributes
    return None if shape is None else shape.dims[attributes.get_int("start") : attributes.get_int("end")]
