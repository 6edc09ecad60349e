"""Guesses which values are the table, ids, offsets and weights of a `Loop` that may be a bag."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

import onnx_ir as ir

from tensorsmith.graph.builder import producer, required
from tensorsmith.passes.recognise.constants import constant
from tensorsmith.passes.recognise.lookups import table_of
from tensorsmith.passes.recognise.weights import View

TO_THE_END = 1 << 62
"""Exporters end an open slice at the largest int64."""


@dataclass(frozen=True)
class Parts:
    """Only a guess: `bag_probes` finds out whether they make a bag."""

    result: ir.Value
    gather: ir.Node
    table: View
    ids: ir.Value
    """As they were before the exporter flattened them, like `weights`."""
    weights: ir.Value | None
    offsets: tuple[ir.Value | None, ...]
    """The candidates, best first. None stands for a bag in each row of 2-D ids."""


def nested(node: ir.Node) -> Iterator[ir.Node]:
    """`node` and all the nodes in its bodies and branches."""
    yield node
    for attribute in node.attributes.values():
        if attribute.type == ir.AttributeType.GRAPH:
            yield from attribute.as_graph().all_nodes()


def reads(node: ir.Node) -> list[ir.Value]:
    """The values of `node`'s own graph that it or its bodies read."""
    values = (value for inner in nested(node) for value in inner.inputs)
    return list(dict.fromkeys(value for value in values if value is not None and value.graph is node.graph))


def find_parts(loop: ir.Node) -> Parts | None:
    """None for a loop that reads no rows of a table. The older exporter gathers inside, the newer in front."""
    gather, product = next(_gathers(loop), (None, None))
    if gather is None or (table := table_of(gather)) is None:
        return None
    result = next(value for value in reversed(loop.outputs) if value.uses() or value.is_graph_output())
    if [reader.op_type for reader in result.consumers()] == ["ConcatFromSequence"]:
        result = result.consumers()[0].outputs[0]
    while not result.is_graph_output() and len(result.uses()) == 1 and _keeps(result.consumers()[0], gather):
        result = result.consumers()[0].outputs[0]
    ids = _outside(required(gather, 1), loop)
    factors = [each for each in product.inputs if each is not gather.outputs[0]] if product else []
    weights = _outside(factors[0], loop) if factors and factors[0] else None
    indexed = [
        required(node, 0)
        for node in nested(loop)
        if node.op_type in ("Gather", "Slice") and required(node, 0).graph is loop.graph
    ]
    offsets = _before_padding([value for value in indexed if _unflattened(value) is not ids])
    rectangle = [None] if ids.shape is not None and len(ids.shape) == 2 else []
    return Parts(result, gather, table, ids, None if _ones(weights) else weights, (*rectangle, *offsets))


def _keeps(node: ir.Node, gather: ir.Node) -> bool:
    """Whether `node` is the exporter's closing cast to the table's type."""
    if node.op_type == "CastLike":
        return node.inputs[1] is gather.inputs[0]
    return node.op_type == "Cast" and node.attributes["to"].as_int() == ir.DataType.FLOAT


def _gathers(loop: ir.Node) -> Iterator[tuple[ir.Node, ir.Node | None]]:
    """Each lookup that the loop makes or reads, and the `Mul` that weighs its rows."""
    for node in filter(table_of, nested(loop)):
        yield node, next((reader for reader in node.outputs[0].consumers() if reader.op_type == "Mul"), None)
    for value in reads(loop):
        while step := producer(value, "Identity", "Cast"):
            value = required(step, 0)
        product = producer(value, "Mul")
        for rows in product.inputs if product else [value]:
            if (gather := producer(rows, "Gather")) and table_of(gather):
                yield gather, product


def _outside(value: ir.Value, loop: ir.Node) -> ir.Value:
    if column := producer(value, "Unsqueeze"):
        value = required(column, 0) if _is(column.inputs[1], [1], [-1]) else value
    if value.graph is not loop.graph and (cut := producer(value, "Slice")):
        value = required(cut, 0)
    return _unflattened(value)


def _unflattened(value: ir.Value) -> ir.Value:
    while node := producer(value, "Identity", "Reshape"):
        if required(node, 0).shape is None or (node.op_type == "Reshape" and not _is(node.inputs[1], [-1])):
            break
        value = required(node, 0)
    return value


def _is(value: ir.Value | None, *choices: list[int]) -> bool:
    return (array := constant(value)) is not None and array.tolist() in choices


def _ones(value: ir.Value | None) -> bool:
    while node := producer(value, "Cast", "CastLike", "Expand", "Identity"):
        value = node.inputs[0]
    if node := producer(value, "ConstantOfShape"):
        return "value" in node.attributes and bool(node.attributes["value"].as_tensor().numpy() == 1)
    return (array := constant(value)) is not None and bool((array == 1).all())


def _before_padding(values: list[ir.Value]) -> list[ir.Value]:
    """The integer lists that `values` are made from as exporters make a bag's bounds, the earliest first."""
    found: list[ir.Value] = []
    while values:
        value, *values = values
        if value.dtype not in (ir.DataType.INT32, ir.DataType.INT64):
            continue
        found = [value, *(other for other in found if other is not value)]
        if node := producer(value, "Identity", "Cast", "Concat", "ScatterElements"):
            values.append(required(node, 0))
        elif node := producer(value, "If"):
            values += reads(node)
        elif (node := producer(value, "Slice")) and (ends := constant(node.inputs[2])) is not None:
            values += [required(node, 0)] if (ends >= TO_THE_END).all() else []
    return [value for value in found if value.shape is not None and len(value.shape) == 1]
