"""Small values that no input affects, such as the bounds of a slice, even where nodes compute them."""

from __future__ import annotations

import numpy as np
import onnx_ir as ir

from tensorsmith.graph.builder import producer, required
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


def constant(value: ir.Value | None, depth: int = 16) -> Array | None:
    if value is None or value.is_graph_input() or depth == 0:
        return None
    if (tensor := ir.convenience.get_const_tensor(value)) is not None:
        return tensor.numpy() if tensor.size <= LARGEST else None
    if node := producer(value, "Shape"):
        return _if_fixed(_sizes(node))
    if not (node := producer(value, *ARITHMETIC)):
        return None
    # Some sizes of a shape may be fixed where others are not.
    shape = producer(node.inputs[0], "Shape") if node.op_type in ("Gather", "Slice") else None
    feeds = {}
    for each in filter(None, node.inputs):
        array = _sizes(shape) if shape and each is node.inputs[0] else constant(each, depth - 1)
        if array is None:
            return None
        feeds[str(each.name)] = array
    from onnx.reference import ReferenceEvaluator  # Slow to import, and few graphs get this far.

    [result] = ReferenceEvaluator(ir.serde.serialize_node(node)).run(None, feeds)
    return _if_fixed(np.asarray(result)) if shape else np.asarray(result)


def _sizes(shape_node: ir.Node) -> Array | None:
    """With -1 for each size that is not fixed."""
    sizes = measured(shape_node)
    return (
        None
        if sizes is None
        else np.array([size if isinstance(size, int) else -1 for size in sizes], np.int64)
    )


def _if_fixed(sizes: Array | None) -> Array | None:
    return sizes if sizes is not None and (sizes >= 0).all() else None


def measured(shape_node: ir.Node) -> tuple[int | ir.SymbolicDim, ...] | None:
    """The sizes that a `Shape` node gives, as far as they are declared."""
    shape, attributes = required(shape_node, 0).shape, shape_node.attributes
    return None if shape is None else shape.dims[attributes.get_int("start") : attributes.get_int("end")]
