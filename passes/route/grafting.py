"""Moves one graph into another that has the same inputs, without a clash of names."""

from __future__ import annotations

import onnx_ir as ir

from tensorsmith.graph.builder import Builder


def defined_values(graph: ir.Graph) -> list[ir.Value]:
    """All that `graph` and its subgraphs define."""
    values: list[ir.Value] = []
    for inner in (graph, *graph.subgraphs()):
        values += [*inner.inputs, *inner.initializers.values()]
        values += [value for node in inner for value in node.outputs]
    return list(dict.fromkeys(values))


def graft(guest: ir.Graph, host: ir.Graph, prefix: str) -> list[ir.Value]:
    """Empties `guest` into the start of `host`, and returns what were its outputs."""
    names = Builder(host)
    inputs = {value.name: value for value in host.inputs}
    axes = {size for value in guest.inputs for size in value.shape or ()}
    for value in defined_values(guest):
        if value in guest.inputs:
            for node, index in tuple(value.uses()):
                node.replace_input_with(index, inputs[value.name])
        elif value.name:
            value.name = names.fresh(prefix + value.name)
            if value.shape is not None:
                # ONNX Runtime takes sizes of one name for equal, and two exports make up the same names.
                sizes = [size if isinstance(size, int) or size in axes else None for size in value.shape]
                value.shape = ir.Shape(sizes)
    for node in guest.all_nodes():
        node.name = names.fresh(node.name or node.op_type)

    nodes, weights, outputs = tuple(guest), tuple(guest.initializers.values()), list(guest.outputs)
    guest.outputs.clear()
    guest.initializers.clear()
    guest.remove(nodes)
    for weight in weights:
        host.register_initializer(weight)
    host.insert_before(host[0], nodes)
    return outputs
