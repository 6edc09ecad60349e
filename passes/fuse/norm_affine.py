"""A constant for each column, multiplied with or added to a norm that has none, becomes its scale or bias."""

from __future__ import annotations

import onnx_ir as ir

from tensorsmith.graph.builder import Builder, operand, producer, required, tensor_of
from tensorsmith.passes.fuse.editor import Editor, NearMiss, require_private
from tensorsmith.passes.fuse.matching import LARGEST_VECTOR, constant, either_order, is_op, stored


def fuse(editor: Editor, node: ir.Node) -> bool:
    if not is_op(node, "Mul", "Add") or (found := _match(node)) is None:
        return False
    _check(editor, node, *found)
    _rewrite(editor, node, *found)
    return True


def _match(node: ir.Node) -> tuple[ir.Node, ir.Value] | None:
    for y, vector in either_order(node):
        norm = producer(y, "LayerNormalization", "RMSNormalization")
        if norm is None or y is not norm.outputs[0] or stored(vector) is None or operand(norm, 2) is not None:
            continue
        if node.op_type == "Add" and norm.op_type == "LayerNormalization":
            return norm, vector
        scale = constant(norm.inputs[1], LARGEST_VECTOR)
        if node.op_type == "Mul" and scale is not None and (scale == 1).all():
            return norm, vector
    return None


def _check(editor: Editor, node: ir.Node, norm: ir.Node, vector: ir.Value) -> None:
    require_private([norm, node], node.outputs[0])
    y, given = editor.sizes.of(norm.outputs[0]) or (), editor.sizes.of(vector) or ()
    by_column = given[-1:] == y[-1:] == editor.sizes.of(required(norm, 1)) and set(given[:-1]) <= {1}
    if not by_column or len(given) > len(y):
        raise NearMiss("it is not one number for each column of the norm")


def _rewrite(editor: Editor, node: ir.Node, norm: ir.Node, vector: ir.Value) -> None:
    if editor.sizes.rank(vector) != 1:
        flat = ir.Tensor(tensor_of(vector).numpy().reshape(-1))
        vector = Builder(editor.graph).weight(str(vector.name), flat)
    index = 1 if node.op_type == "Mul" else 2
    norm.resize_inputs(index + 1)
    norm.replace_input_with(index, vector)
    editor.replace(node.outputs[0], norm.outputs[0])
