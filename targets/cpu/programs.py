"""Joins each run of a transformer's native nodes into one `Program` node, which only this target has.

A decode step streams all the weights through the caches, so ONNX Runtime starts each node cold, on one thread.
That is a third of the step. A program keeps the threads together, and idle ones fetch the next weights.

Part `N`'s attributes have the prefix `N.`, and `N.op`, `N.inputs` and `N.outputs` are added to them. The last two
number the node's inputs, then its outputs, then buffers in the order of their first use. -1 is an absent input.
"""

from __future__ import annotations

import itertools
from collections.abc import Sequence

import onnx_ir as ir

from tensorsmith.dialect import DOMAIN, collectives, linear, packed_attention, paged_attention
from tensorsmith.graph.builder import Builder, remove, replace, required

OP_TYPE = "Program"
NORMS = ("RMSNormalization", "LayerNormalization")


def join(model: ir.Model) -> None:
    """Changes a graph in which every dialect node is native."""
    if not any(paged_attention.matches(node) or packed_attention.matches(node) for node in model.graph):
        return
    runs = [list(nodes) for joinable, nodes in itertools.groupby(model.graph, _is_joinable) if joinable]
    for nodes in runs:
        if len(nodes) > 1 and any(map(linear.matches, nodes)):
            write(nodes)


def _is_joinable(node: ir.Node) -> bool:
    # ONNX Runtime cannot infer the types of a program's outputs.
    typed = all(value.dtype is not None for value in node.outputs)
    kinds = (
        linear.matches,
        packed_attention.matches,
        paged_attention.matches,
        collectives.matches,
        _is_plain_norm,
    )
    return typed and any(matches(node) for matches in kinds)


def _is_plain_norm(node: ir.Node) -> bool:
    if node.domain != "" or node.op_type not in NORMS or len(node.outputs) > 1:
        return False
    x = required(node, 0)
    if x.dtype != ir.DataType.FLOAT or not x.shape:
        return False
    vectors = [None if each.is_graph_input() else each.const_value for each in filter(None, node.inputs[1:])]
    return node.attributes.get_int("axis", -1) in (-1, len(x.shape) - 1) and all(
        each is not None and each.dtype == x.dtype and each.shape.dims == (x.shape[-1],) for each in vectors
    )


def _attributes(node: ir.Node) -> dict[str, object]:
    if node.domain == DOMAIN:
        return {"op": node.op_type} | {name: each.value for name, each in node.attributes.items()}
    epsilon = node.attributes.get_float("epsilon", 1e-5)
    return {"op": "Norm", "centered": int(node.op_type == "LayerNormalization"), "epsilon": epsilon}


def write(nodes: Sequence[ir.Node], *, brief: bool = False) -> None:
    """A `brief` program gathers no threads of its own."""
    inside = set(nodes)
    read = dict.fromkeys(value for node in nodes for value in filter(None, node.inputs))
    inputs = [value for value in read if value.producer() not in inside]
    outputs = [
        value
        for node in nodes
        for value in node.outputs
        if value.is_graph_output() or not inside.issuperset(value.consumers())
    ]
    numbers = {value: number for number, value in enumerate([*inputs, *outputs])}
    last_reader = {value: node for node in nodes for value in node.inputs}
    ports, free = len(numbers), list[int]()
    fresh = itertools.count(ports)

    attributes: dict[str, object] = {"parts": len(nodes)} | ({"brief": 1} if brief else {})
    for index, node in enumerate(nodes):
        for value in node.outputs:
            if value not in numbers:
                numbers[value] = free.pop() if free else next(fresh)
        wiring = {
            "inputs": [-1 if value is None else numbers[value] for value in node.inputs],
            "outputs": [numbers[value] for value in node.outputs],
        }
        attributes |= {f"{index}.{name}": each for name, each in (_attributes(node) | wiring).items()}
        spent = {numbers[value] for value in filter(None, node.inputs) if last_reader[value] is node}
        free += sorted(number for number in spent if number >= ports)

    program = Builder.before(nodes[0]).node(OP_TYPE, inputs, attributes, domain=DOMAIN, outputs=len(outputs))
    for old, new in zip(outputs, program.outputs, strict=True):
        replace(old, new)
    for node in reversed(nodes):
        remove(node)
