"""`x / sqrt(mean(x²) + epsilon)` becomes `RMSNormalization`, or `LayerNormalization` if `x` was centred."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from tensorsmith.graph.builder import producer, required
from tensorsmith.passes.fuse.editor import Editor, NearMiss, require_float32, require_private
from tensorsmith.passes.fuse.matching import either_order, is_op, partner, readers, reduced_axes, scalar


@dataclass(frozen=True)
class Match:
    x: ir.Value
    epsilon: ir.Value | None
    """None where it is not added under the root."""
    squared: bool
    means: list[ir.Node]
    nodes: list[ir.Node]
    result: ir.Value

    @property
    def centred(self) -> bool:
        return len(self.means) == 2


def fuse_layer_norm(editor: Editor, node: ir.Node) -> bool:
    return _fuse(editor, node, centred=True)


def fuse_rms_norm(editor: Editor, node: ir.Node) -> bool:
    return _fuse(editor, node, centred=False)


def _fuse(editor: Editor, node: ir.Node, centred: bool) -> bool:
    if (found := _match(node)) is None or found.centred != centred:
        return False
    _rewrite(editor, found, _check(editor, found))
    return True


def _match(root: ir.Node) -> Match | None:
    if not is_op(root, "Sqrt", "Pow"):
        return None
    add = producer(root.inputs[0], "Add")
    for variance, epsilon in either_order(add) if add else [(required(root, 0), None)]:
        mean = producer(variance, "ReduceMean")
        square = producer(mean.inputs[0], "Pow", "Mul") if mean else None
        if mean is None or square is None:
            continue
        x = required(square, 0)
        squared = scalar(square.inputs[1]) == 2 if square.op_type == "Pow" else square.inputs[1] is x
        if not (division := _division(root, x)):
            continue
        nodes, result = [square, mean, *filter(None, [add]), root, *division], division[-1].outputs[0]
        if division[0].op_type == "Add":
            epsilon = None
        sub = producer(x, "Sub")
        centre = producer(sub.inputs[1], "ReduceMean") if sub else None
        if sub and centre and centre.inputs[0] is sub.inputs[0]:
            return Match(required(sub, 0), epsilon, squared, [centre, mean], [centre, sub, *nodes], result)
        return Match(x, epsilon, squared, [mean], nodes, result)
    return None


def _division(root: ir.Node, x: ir.Value) -> list[ir.Node]:
    """The nodes that divide `x` by the square root, directly, through its reciprocal or after an `Add`."""
    y, power = root.outputs[0], 0.5 if root.op_type == "Sqrt" else scalar(root.inputs[1])
    if power == -0.5:
        return [node for node in readers(y, "Mul") if partner(node, y) is x][:1]
    for node in readers(y, "Div", "Reciprocal") if power == 0.5 else ():
        if tuple(node.inputs) == (x, y):
            return [node]
        if node.op_type == "Reciprocal" or scalar(node.inputs[0]) == 1:
            for product in readers(node.outputs[0], "Mul"):
                if partner(product, node.outputs[0]) is x:
                    return [node, product]
    for add in readers(y, "Add") if power == 0.5 else ():
        for node in readers(add.outputs[0], "Div"):
            if node.inputs[0] is x:
                return [add, node]
    return []


def _check(editor: Editor, found: Match) -> int:
    """Gives the width of a row."""
    require_float32(found.x)
    dims = editor.sizes.of(found.x)
    if not dims or not isinstance(dims[-1], int) or dims[-1] == 0:
        raise NearMiss("the size of its last axis is not fixed")
    for mean in found.means:
        if reduced_axes(mean, len(dims)) != [len(dims) - 1]:
            raise NearMiss("it normalises over another axis than the last")
        if not mean.attributes.get_int("keepdims", 1):
            raise NearMiss("a mean drops its axis, and so is broadcast along another")
    if not found.squared:
        raise NearMiss("it takes the mean of something other than squares")
    if found.epsilon is None:
        raise NearMiss("its epsilon is added outside the square root, or it has none")
    if (epsilon := scalar(found.epsilon)) is None or not epsilon >= 0:
        raise NearMiss("its epsilon is not one constant number of at least zero")
    if not editor.sizes.same(found.x, found.result):
        raise NearMiss("one of its constants adds axes to the result")
    require_private(found.nodes, found.result)
    return dims[-1]


def _rewrite(editor: Editor, found: Match, width: int) -> None:
    """The scale is all ones, until the model's own is fused in."""
    build = editor.before(found.result)
    norm = build.LayerNormalization if found.centred else build.RMSNormalization
    ones = build.constant(np.ones(width), np.float32)
    editor.replace(found.result, norm(found.x, ones, axis=-1, epsilon=scalar(found.epsilon)))
