"""Joins the small layers of a recommender's towers, and what stands between them, into `Program` nodes.

For one row, ONNX Runtime takes longer to start such a node than the node takes to run.
"""

from __future__ import annotations

import itertools
from typing import Any

import onnx_ir as ir

from tensorsmith.dialect import (
    DOMAIN,
    causal_attention,
    collectives,
    distinct_rows,
    linear,
    packed_attention,
    paged_attention,
    route,
)
from tensorsmith.graph.builder import Builder, has_subgraph, operand, producer, remove, replace_node, required
from tensorsmith.graph.checking import prune
from tensorsmith.targets.cpu import adapted, programs

MOST_WEIGHTS = 1 << 16
MOST_PRODUCTS = 1 << 13
"""Past these, in a layer and in a row's interaction, the arithmetic outweighs the start."""


def suit(model: ir.Model) -> bool:
    """Whether it has small native layers, and no order among its nodes that must be kept."""
    if any(
        kind.matches(node)
        for kind in (causal_attention, packed_attention, paged_attention, collectives)
        for node in model.graph
    ):
        return False
    return any(
        adapted.matches(node) or linear.read(node).format != "fp32"
        for node in filter(is_small_layer, model.graph)
    )


def is_small_layer(node: ir.Node) -> bool:
    if not linear.matches(node):
        return False
    layer = linear.read(node)
    flat = layer.x.shape is not None and len(layer.x.shape) == 2
    return flat and layer.format != "fp8" and layer.in_features * layer.columns <= MOST_WEIGHTS


def join(model: ir.Model) -> None:
    """Changes a graph in which every dialect node is native."""
    graph = model.graph
    joinable = {node for node in graph if _is_part(node)}
    turns = {turn for node in joinable if (turn := _turn_of(node))}
    _hoist(graph, joinable)
    rest = [node for node in graph if node not in turns]
    for nodes in [list(run) for inside, run in itertools.groupby(rest, joinable.__contains__) if inside]:
        if len(nodes) > 1 and any(map(linear.matches, nodes)):
            programs.write([_as_part(node) for node in nodes], brief=True)
    prune(model)


def _is_part(node: ir.Node) -> bool:
    if any(value.dtype is None for value in node.outputs):
        return False
    return is_small_layer(node) or route.matches(node) or _glue(node) is not None


def _glue(node: ir.Node) -> tuple[str, list[ir.Value], dict[str, Any]] | None:
    """The part's name, inputs and attributes for a standard node that has one."""
    x = operand(node, 0)
    if node.domain != "" or x is None or x.dtype != ir.DataType.FLOAT or not x.shape:
        return None
    second = operand(node, 1)
    fixed = None if second is None or second.is_graph_input() else second.const_value
    numbers = fixed.numpy().tolist() if fixed is not None and node.op_type in ("Reshape", "Squeeze") else None
    rows = -1 if node.attributes.get_int("allowzero") else 0
    match node.op_type:
        case "Concat" if node.attributes.get_int("axis") in (-1, len(x.shape) - 1):
            return "Concat", list(filter(None, node.inputs)), {}
        case "Reshape" if numbers and numbers[0] in (-1, rows) and all(size > 0 for size in numbers[1:]):
            return "Reshape", [x], {"shape": numbers}
        case "Squeeze" if numbers in ([1], [-1]) and x.shape.dims[1:] == (1,):
            return "Reshape", [x], {"shape": [-1]}
        case "Gather" if second and _are_owners(second) and node.attributes.get_int("axis", 0) == 0:
            return "Gather", [x, second], {}
        case "MatMul" if _turn_of(node):
            return "Interaction", [x], {}
    return None


def _are_owners(value: ir.Value) -> bool:
    return (node := value.producer()) is not None and distinct_rows.matches(node) and value is node.outputs[0]


def _turn_of(node: ir.Node) -> ir.Node | None:
    """For a small `x @ x.transpose(1, 2)`, the transposition, if nothing else reads it."""
    if (node.domain, node.op_type) != ("", "MatMul") or not (turn := producer(node.inputs[1], "Transpose")):
        return None
    x, turned = required(node, 0), turn.outputs[0]
    if turn.inputs[0] is not x or len(turned.uses()) > 1 or turned.is_graph_output():
        return None
    match x.shape and x.shape.dims, list(turn.attributes.get_ints("perm", ())):
        case (_, int(count), int(size)), [0, 2, 1] if count * count * size <= MOST_PRODUCTS:
            return turn
    return None


def _hoist(graph: ir.Graph, joinable: set[ir.Node]) -> None:
    """Moves to the front what needs no part, such as the lookups, so that it does not cut a run in two."""
    front: dict[ir.Node, None] = {}
    for node in graph:
        if (
            node not in joinable
            and not has_subgraph(node)
            and all(each in front for each in node.predecessors())
        ):
            front[node] = None
    graph.extend([node for node in graph if node not in front])


def _as_part(node: ir.Node) -> ir.Node:
    if (glue := _glue(node)) is None:
        return node
    name, inputs, attributes = glue
    part, turn = Builder.before(node).node(name, inputs, attributes, domain=DOMAIN), _turn_of(node)
    replace_node(node, part.outputs)
    if turn:
        remove(turn)
    return part
