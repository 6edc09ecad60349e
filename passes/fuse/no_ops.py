"""Finds the nodes whose result is one of their inputs."""

from __future__ import annotations

import onnx_ir as ir

from tensorsmith.graph.builder import Builder, operand, required
from tensorsmith.passes.fuse.editor import Editor, is_read
from tensorsmith.passes.fuse.matching import either_order, is_op, permutation, scalar
from tensorsmith.passes.fuse.shape_rules import slice_bounds


def bypass(editor: Editor, node: ir.Node) -> list[ir.Value] | None:
    source = _source(editor, node) if node.domain == "" and operand(node, 0) is not None else None
    return None if source is None else [source]


def _source(editor: Editor, node: ir.Node) -> ir.Value | None:
    x, y, sizes = required(node, 0), node.outputs[0], editor.sizes
    match node.op_type:
        case "Identity":
            return x
        case "Cast" if x.dtype == node.attributes.get_int("to"):
            return x
        case "Concat" | "Sum" | "Min" | "Max" if len(node.inputs) == 1:
            return x
        case "Expand" | "Tile" if sizes.same(x, y):
            return x
        case "Slice" if sizes.same(x, y) and slice_bounds(sizes, node) is not None:
            return x
        case "Transpose" if (rank := sizes.rank(x)) is not None:
            return x if permutation(node, rank) == tuple(range(rank)) else None
        case "Dropout" if not any(map(is_read, node.outputs[1:])):
            return x if operand(node, 2) is None or scalar(operand(node, 2)) == 0 else None
        case "Div" if scalar(node.inputs[1]) == 1 and sizes.same(x, y):
            return x
        # Adding zero to a float is not quite nothing: it takes the sign off a negative zero.
        case "Mul" | "Add" if node.op_type == "Mul" or (y.dtype is not None and y.dtype.is_integer()):
            neutral = 1 if node.op_type == "Mul" else 0
            return next((a for a, b in either_order(node) if scalar(b) == neutral and sizes.same(a, y)), None)
    return None


def fix_cast(editor: Editor, node: ir.Node) -> list[ir.Value] | None:
    """A `CastLike` counts as a reader of a value whose type is all that it needs."""
    if not is_op(node, "CastLike") or (dtype := required(node, 1).dtype) is None:
        return None
    return [Builder.before(node).Cast(node.inputs[0], to=dtype, **node.attributes)]
