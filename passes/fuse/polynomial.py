"""Multiplies out a few arithmetic nodes into a polynomial in two values."""

from __future__ import annotations

import onnx_ir as ir

from tensorsmith.graph.builder import producer, required
from tensorsmith.passes.fuse.matching import scalar

Polynomial = dict[tuple[int, int], float]
"""The factor of each term, by its powers of the two values."""

ARITHMETIC = ("Add", "Mul", "Div", "Pow")


def expand(
    value: ir.Value, x: ir.Value, y: ir.Value, nodes: list[ir.Node], depth: int = 6
) -> Polynomial | None:
    """None unless `value` is made of `x`, `y` and scalars alone. The nodes on the way are added to `nodes`."""
    if value is x or value is y:
        return {(int(value is x), int(value is y)): 1.0}
    if (number := scalar(value)) is not None:
        return {(0, 0): number}
    if depth == 0 or (node := producer(value, *ARITHMETIC)) is None:
        return None
    nodes.append(node)
    left = expand(required(node, 0), x, y, nodes, depth - 1)
    if left is None or (right := expand(required(node, 1), x, y, nodes, depth - 1)) is None:
        return None
    number = scalar(node.inputs[1])
    match node.op_type:
        case "Add":
            return {term: left.get(term, 0) + right.get(term, 0) for term in left | right}
        case "Mul":
            return _product(left, right)
        case "Div" if number:
            return _product(left, {(0, 0): 1 / number})
        case "Pow" if number in (2, 3):
            square = _product(left, left)
            return square if number == 2 else _product(square, left)
    return None


def _product(left: Polynomial, right: Polynomial) -> Polynomial:
    result: Polynomial = {}
    for (a, b), first in left.items():
        for (c, d), second in right.items():
            result[a + c, b + d] = result.get((a + c, b + d), 0) + first * second
    return result
