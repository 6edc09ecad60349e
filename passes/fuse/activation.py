"""An activation of a `Linear`'s result, or the same one of all its siblings' results, moves into the layer."""

from __future__ import annotations

import dataclasses
from dataclasses import dataclass

import onnx_ir as ir

from tensorsmith.dialect import linear
from tensorsmith.graph.builder import Builder
from tensorsmith.passes.fuse.editor import Editor, NearMiss, other_use, require_private
from tensorsmith.passes.fuse.matching import partner, readers

PLAIN: dict[str, linear.Activation] = {"Relu": "relu", "Sigmoid": "sigmoid", "Tanh": "tanh"}


@dataclass(frozen=True)
class Match:
    kind: linear.Activation
    nodes: tuple[ir.Node, ...]
    alpha: float = 0.0

    @property
    def result(self) -> ir.Value:
        return self.nodes[-1].outputs[0]


def fuse(editor: Editor, node: ir.Node) -> bool:
    if not linear.matches(node):
        return False
    layer, y = linear.read(node), node.outputs[0]
    if layer.activation != "none" or (layer.residual is not None and layer.addend is not None):
        return False
    split = next(iter(readers(y, "Split")), None)
    if found := _match(y):
        require_private([node, *found.nodes], found.result)
        editor.replace_with_layer(found.result, _activated(layer, found), node)
        return True
    if split is None or not (matches := [each for part in split.outputs if (each := _match(part))]):
        return False
    _check_parts(node, split, matches)
    _rewrite_parts(editor, node, split, matches)
    return True


def _match(x: ir.Value) -> Match | None:
    for node in readers(x, *PLAIN, "LeakyRelu", "Gelu", "Swish"):
        attributes = node.attributes
        match node.op_type:
            case "Sigmoid" if products := [m for m in readers(node.outputs[0], "Mul") if _times(m, node, x)]:
                return Match("silu", (node, products[0]))
            case "Swish" if attributes.get_float("alpha", 1.0) == 1:
                return Match("silu", (node,))
            case "LeakyRelu":
                return Match("leaky_relu", (node,), attributes.get_float("alpha", 0.01))
            case "Gelu":
                return Match(
                    "gelu_tanh" if attributes.get_string("approximate") == "tanh" else "gelu", (node,)
                )
            case name if name in PLAIN:
                return Match(PLAIN[name], (node,))
    return None


def _times(product: ir.Node, node: ir.Node, x: ir.Value) -> bool:
    return partner(product, node.outputs[0]) is x


def _activated(layer: linear.Linear, found: Match) -> linear.Linear:
    """What was added last is now added before the activation."""
    addend = layer.addend if layer.residual is None else layer.residual
    return dataclasses.replace(layer, addend=addend, residual=None, activation=found.kind, alpha=found.alpha)


def _check_parts(node: ir.Node, split: ir.Node, matches: list[Match]) -> None:
    if len(matches) < len(split.outputs) or len({(each.kind, each.alpha) for each in matches}) > 1:
        raise NearMiss("the parts of its result do not all have the same activation")
    if use := other_use(node.outputs[0], [split]):
        raise NearMiss(f"its result {use}")
    for part, found in zip(split.outputs, matches, strict=True):
        if use := other_use(part, found.nodes):
            raise NearMiss(f"a part of its result {use}")
        require_private(found.nodes, found.result)


def _rewrite_parts(editor: Editor, node: ir.Node, split: ir.Node, matches: list[Match]) -> None:
    y = linear.write(Builder.before(node), _activated(linear.read(node), matches[0]))
    editor.replace(node.outputs[0], y)
    for part, found in zip(split.outputs, matches, strict=True):
        editor.replace(found.result, part)
