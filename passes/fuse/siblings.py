"""`Linear` layers on one input, such as Q, K and V, become one wider layer and a `Split`."""

from __future__ import annotations

from collections.abc import Hashable

import numpy as np
import onnx_ir as ir

from tensorsmith.dialect import linear
from tensorsmith.graph.builder import Builder, tensor_of
from tensorsmith.graph.tensors import concatenate_rows
from tensorsmith.passes.fuse.editor import Editor, other_use, place
from tensorsmith.passes.quantize.layers import find_layers
from tensorsmith.passes.quantize.roles import find_routers

NAME = "sibling projections"


def join(editor: Editor) -> None:
    # A mixture's router stays wide when its siblings are quantized.
    routers = find_routers(editor.graph, find_layers(editor.graph, editor.from_onnx))
    for family in _match(editor.graph, {node for layer in routers for node in layer.linears}):
        for group in _check(editor, family):
            _rewrite(editor, group)
            editor.log.applied[NAME] += 1


def _match(graph: ir.Graph, apart: set[ir.Node]) -> list[list[ir.Node]]:
    """The layers with nothing but a bias, by input, each family in the graph's order."""
    families: dict[ir.Value, list[ir.Node]] = {}
    for node in filter(linear.matches, graph):
        layer = linear.read(node)
        extras = (layer.addend, layer.residual, layer.input_scale)
        plain = layer.format == "fp32" and layer.activation == "none" and extras == (None, None, None)
        if plain and node not in apart:
            families.setdefault(layer.x, []).append(node)
    return [family for family in families.values() if len(family) > 1]


def _check(editor: Editor, family: list[ir.Node]) -> list[list[ir.Node]]:
    groups: dict[Hashable, list[ir.Node]] = {}
    for node in family:
        layer = linear.read(node)
        if other_use(layer.weight, [node]):
            editor.log.decline(NAME, place(node), "its weight is shared, and would be stored twice")
        else:
            groups.setdefault(editor.precision_of(layer.parts[0].module), []).append(node)
    if len(groups) > 1:
        for group in groups.values():
            where = " + ".join(map(place, group))
            editor.log.decline(NAME, where, "other layers on the same input have another precision")
    return [group for group in groups.values() if len(group) > 1]


def _rewrite(editor: Editor, group: list[ir.Node]) -> None:
    build, layers = Builder.before(group[0]), [linear.read(node) for node in group]
    first, bias = layers[0], None
    weight = build.weight(
        str(first.weight.name), concatenate_rows([tensor_of(each.weight) for each in layers])
    )
    if any(each.bias is not None for each in layers):
        biases = [
            np.zeros(each.columns, np.float32) if each.bias is None else tensor_of(each.bias).numpy()
            for each in layers
        ]
        bias = build.weight("bias", ir.Tensor(np.concatenate(biases)))
    parts = tuple(part for each in layers for part in each.parts)
    y = linear.write(build, linear.Linear(first.x, weight, parts, first.in_features, bias))
    widths = build.ints(*(each.columns for each in layers))
    split = build.node("Split", [y, widths], {"axis": -1}, outputs=len(layers))
    for node, output in zip(group, split.outputs, strict=True):
        editor.replace(node.outputs[0], output)
