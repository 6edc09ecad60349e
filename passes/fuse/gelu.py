"""GELU written out with `Erf` or `Tanh` becomes `Gelu`.

Both sides of the curve are compared as polynomials, so the order and grouping of the operands do not matter.
"""

from __future__ import annotations

import math
from dataclasses import dataclass

import onnx_ir as ir

from tensorsmith.graph.builder import producer, required
from tensorsmith.passes.fuse.editor import Editor, NearMiss, require_float32, require_private
from tensorsmith.passes.fuse.matching import is_op, readers
from tensorsmith.passes.fuse.polynomial import ARITHMETIC, Polynomial, expand

SLOPE = math.sqrt(2 / math.pi)
INSIDE: dict[str, Polynomial] = {
    "Erf": {(1, 0): math.sqrt(0.5)},
    "Tanh": {(1, 0): SLOPE, (3, 0): SLOPE * 0.044715},
}
OUTSIDE: Polynomial = {(1, 0): 0.5, (1, 1): 0.5}
TOLERANCE = 1e-6
"""A few roundings to float32."""
REACH = 5
"""The most nodes between the curve and either end of the formula."""


@dataclass(frozen=True)
class Match:
    x: ir.Value
    result: ir.Value
    nodes: list[ir.Node]
    exact: bool


def fuse(editor: Editor, node: ir.Node) -> bool:
    if not is_op(node, *INSIDE) or (found := _match(node)) is None:
        return False
    require_float32(found.x)
    if not found.exact:
        raise NearMiss("its constants are not those of GELU")
    require_private(found.nodes, found.result)
    constants = [
        v for each in found.nodes for v in each.inputs if v is not None and v.const_value is not None
    ]
    if any((editor.sizes.rank(value) or 0) > (editor.sizes.rank(found.x) or 0) for value in constants):
        raise NearMiss("one of its constants adds axes to the result")
    form = "tanh" if node.op_type == "Tanh" else "none"
    editor.replace(found.result, editor.before(found.result).Gelu(found.x, approximate=form))
    return True


def _match(curve: ir.Node) -> Match | None:
    """The formula with GELU's constants if there is one, or else any with its terms."""
    argument, y, near = required(curve, 0), curve.outputs[0], None
    for x in _upstream(argument):
        inner = [curve]
        inside = expand(argument, x, y, inner)
        if inside is None or inside.keys() != INSIDE[curve.op_type].keys():
            continue
        for result in _downstream(y):
            nodes = list(inner)
            outside = expand(result, x, y, nodes)
            if outside is not None and outside.keys() == OUTSIDE.keys():
                near = Match(
                    x, result, nodes, _close(inside, INSIDE[curve.op_type]) and _close(outside, OUTSIDE)
                )
                if near.exact:
                    return near
    return near


def _upstream(value: ir.Value) -> list[ir.Value]:
    found, level = [value], [value]
    for _ in range(REACH):
        nodes = filter(None, (producer(each, *ARITHMETIC) for each in level))
        level = [
            each for node in nodes for each in node.inputs if each is not None and each.const_value is None
        ]
        found += level
    return list(dict.fromkeys(found))


def _downstream(value: ir.Value) -> list[ir.Value]:
    found, level = [], [value]
    for _ in range(REACH):
        level = list(dict.fromkeys(node.outputs[0] for each in level for node in readers(each, *ARITHMETIC)))
        found += level
    return found


def _close(found: Polynomial, wanted: Polynomial) -> bool:
    return all(math.isclose(found[term], factor, rel_tol=TOLERANCE) for term, factor in wanted.items())
