"""Which values of a graph depend on which."""

from __future__ import annotations

from collections.abc import Callable, Iterable

import onnx_ir as ir

from tensorsmith.passes.fuse.matching import is_op


def reads(node: ir.Node) -> list[ir.Value]:
    """Its inputs, and the values of its graph that its branches or its body read."""
    bodies = [each.as_graph() for each in node.attributes.values() if each.type == ir.AttributeType.GRAPH]
    inner = (value for body in bodies for each in body.all_nodes() for value in each.inputs)
    return [value for value in (*node.inputs, *inner) if value is not None and value.graph is node.graph]


def downstream(
    graph: ir.Graph, seeds: Iterable[ir.Value], follow: Callable[[ir.Node], Iterable[ir.Value]] = reads
) -> set[ir.Value]:
    reached = set(seeds)
    for node in graph:
        if not reached.isdisjoint(follow(node)):
            reached.update(node.outputs)
    return reached


def from_tokens(graph: ir.Graph, *others: ir.Value) -> set[ir.Value]:
    """The values that depend on `others`, or on more of the ids than how many there are."""
    ids = graph.inputs[0]
    return downstream(graph, [ids, *others], lambda node: [] if measures(node, ids) else reads(node))


def measures(node: ir.Node, value: ir.Value) -> bool:
    return is_op(node, "Shape", "Size") and node.inputs[0] is value
