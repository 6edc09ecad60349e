"""`silu(gate) * up` becomes `SwiGLU`, or the activation of the `Linear` whose two halves they are."""

from __future__ import annotations

import dataclasses
from dataclasses import dataclass

import onnx_ir as ir

from tensorsmith.dialect import linear, swiglu
from tensorsmith.graph.builder import Builder, producer, required, tensor_of
from tensorsmith.graph.tensors import concatenate_rows, dims, slice_rows
from tensorsmith.passes.fuse.editor import Editor, NearMiss, other_use, require_float32, require_private
from tensorsmith.passes.fuse.matching import either_order, is_op, partner, readers
from tensorsmith.passes.fuse.views import columns_of


@dataclass(frozen=True)
class Match:
    gate: ir.Value
    up: ir.Value
    nodes: tuple[ir.Node, ...]

    @property
    def result(self) -> ir.Value:
        return self.nodes[-1].outputs[0]


def fuse(editor: Editor, node: ir.Node) -> bool:
    if (found := _match(node)) is None:
        return False
    require_float32(found.gate)
    require_private(found.nodes, found.result)
    if not editor.sizes.same(found.gate, found.up):
        raise NearMiss("the gate and what it multiplies are not known to have the same shape")
    if not _rewrite_layer(editor, found):
        editor.replace(found.result, swiglu.write(editor.before(found.result), found.gate, found.up))
    return True


def _match(node: ir.Node) -> Match | None:
    """The product of `gate`, `sigmoid(gate)` and `up`, in any order."""
    if not is_op(node, "Sigmoid", "Swish") or node.attributes.get_float("alpha", 1.0) != 1:
        return None
    gate, y = required(node, 0), node.outputs[0]
    for first in readers(y, "Mul"):
        factor = partner(first, y)
        if node.op_type == "Swish":
            options = [Match(gate, factor, (node, first))]
        else:
            options = [
                Match(gate, b, (node, first, second))
                for second in readers(first.outputs[0], "Mul")
                for third in [partner(second, first.outputs[0])]
                for a, b in ((factor, third), (third, factor))
                if a is gate
            ]
            if inner := producer(factor, "Mul"):
                options += [Match(gate, b, (node, inner, first)) for a, b in either_order(inner) if a is gate]
        for found in options:
            # A constant factor is a scale, and not a gated value.
            if found.up.const_value is None and found.up.producer() not in found.nodes:
                return found
    return None


def _rewrite_layer(editor: Editor, found: Match) -> bool:
    cuts = [node for value in (found.gate, found.up) if (node := producer(value, "Split", "Slice"))]
    if len(cuts) < 2 or cuts[0].inputs[0] is not cuts[1].inputs[0]:
        return False
    whole = required(cuts[0], 0)
    if (node := whole.producer()) is None or not linear.matches(node):
        return False
    layer = linear.read(node)
    if layer.activation != "none" or layer.residual is not None or layer.columns % 2:
        return False
    if other_use(whole, cuts) or other_use(found.gate, found.nodes) or other_use(found.up, found.nodes):
        return False
    low, high = range(layer.columns // 2), range(layer.columns // 2, layer.columns)
    spans = columns_of(editor, found.gate), columns_of(editor, found.up)
    movable = layer.format == "fp32" and layer.addend is None and not other_use(layer.weight, [node])
    if spans == (high, low) and movable:
        layer = _swap_halves(editor.before(whole), layer)
    elif spans != (low, high):
        return False
    editor.replace_with_layer(found.result, dataclasses.replace(layer, activation="swiglu"), node)
    return True


def _swap_halves(build: Builder, layer: linear.Linear) -> linear.Linear:
    """A source layer that spans the middle is named twice in the parts, its later columns first."""
    half = layer.columns // 2

    def swap(value: ir.Value) -> ir.Value:
        tensor = tensor_of(value)
        halves = [slice_rows(tensor, half, dims(tensor)[0]), slice_rows(tensor, 0, half)]
        return build.weight(str(value.name), concatenate_rows(halves))

    low, high, start = [], [], 0
    for part in layer.parts:
        below = min(max(half - start, 0), part.width)
        low.append(linear.Part(part.module, below))
        high.append(linear.Part(part.module, part.width - below))
        start += part.width
    parts = tuple(part for part in high + low if part.width)
    bias = None if layer.bias is None else swap(layer.bias)
    return dataclasses.replace(layer, weight=swap(layer.weight), bias=bias, parts=parts)
