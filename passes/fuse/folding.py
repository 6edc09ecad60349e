"""Computes at compile time what no input affects, as long as it is small."""

from __future__ import annotations

import math

import onnx_ir as ir

from tensorsmith.graph.builder import Builder, tensor_of
from tensorsmith.graph.checking import SMALL_ELEMENTS
from tensorsmith.passes.fuse.editor import Editor, other_use
from tensorsmith.passes.fuse.matching import constant, is_op, stored
from tensorsmith.passes.fuse.probing import run_node
from tensorsmith.passes.fuse.shape_rules import BROADCASTING
from tensorsmith.signature import Array

# A list of what may be folded, so that nothing random is, and no quantized weight is widened.
FOLDED = BROADCASTING | frozenset(
    {"Cast", "Reshape", "Flatten", "Squeeze", "Unsqueeze", "Transpose", "Concat", "Split", "Slice", "Gather"}
    | {
        "Expand",
        "Tile",
        "ConstantOfShape",
        "Range",
        "Trilu",
        "Not",
        "Neg",
        "Abs",
        "Sqrt",
        "Reciprocal",
        "Exp",
    }
    | {"Log", "Sin", "Cos", "Tanh", "Sigmoid", "Relu", "Floor", "Ceil", "Clip", "MatMul", "CumSum"}
    | {"ReduceSum", "ReduceProd", "ReduceMean", "ReduceMin", "ReduceMax", "ReduceL2"}
)
LARGEST = 1 << 16
"""The most elements that folding reads or writes in one tensor."""
GROWTH = 4096
"""How many elements more than its inputs a result may have."""
PLAIN_KINDS = "biuf"


def fold(editor: Editor, node: ir.Node) -> list[ir.Value] | None:
    build, result = Builder(editor.graph), node.outputs[0]
    if is_op(node, "Constant"):
        tensor = ir.convenience.get_const_tensor(result)
        return None if tensor is None else [build.weight(str(result.name), tensor)]
    contents = editor.sizes.contents(result)
    if contents is not None and result.dtype and not any(isinstance(each, str) for each in contents.flat):
        return [build.constant(contents, result.dtype.numpy())]
    inputs = [value for value in node.inputs if value is not None]
    if not is_op(node, *FOLDED) or not all(stored(value) is not None for value in inputs):
        return None
    if not _worth_folding(editor, node, inputs) or (arrays := _evaluate(editor, node, inputs)) is None:
        return None
    # A layer of an ONNX source is known by its weight's name.
    stem = str(max(inputs, key=lambda value: tensor_of(value).size).name)
    return [build.weight(stem, ir.Tensor(array)) for array in arrays]


def _worth_folding(editor: Editor, node: ir.Node, inputs: list[ir.Value]) -> bool:
    written = 0
    for value in node.outputs:
        dims = editor.sizes.of(value)
        if dims is None or any(isinstance(size, str) for size in dims):
            return False
        written += math.prod(map(int, dims))
    read = {value: tensor_of(value).size for value in inputs}
    tied = any(size > SMALL_ELEMENTS and other_use(value, [node]) for value, size in read.items())
    plain = all(value.dtype and value.dtype.numpy().kind in PLAIN_KINDS for value in (*inputs, *node.outputs))
    allowed = SMALL_ELEMENTS if tied else min(LARGEST, sum(read.values()) + GROWTH)
    return plain and max(read.values()) <= LARGEST and written <= allowed


def _evaluate(editor: Editor, node: ir.Node, inputs: list[ir.Value]) -> list[Array] | None:
    # A node that cannot be run stays, and whatever is wrong with it is reported when the engine runs it.
    arrays = run_node(node, {value: constant(value, LARGEST) for value in inputs}, editor.sizes.opset) or []
    expected = [(editor.sizes.of(value), value.dtype and value.dtype.numpy()) for value in node.outputs]
    return arrays if [(array.shape, array.dtype) for array in arrays] == expected else None
