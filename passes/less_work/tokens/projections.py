"""Lets a `PackedAttention` read a joined projection in place, and projects only the queries that it asks for."""

from __future__ import annotations

import itertools
from dataclasses import replace

import onnx_ir as ir

from tensorsmith.dialect import linear, packed_attention
from tensorsmith.graph.builder import Builder, producer, replace_node, required
from tensorsmith.graph.builder import replace as replace_value
from tensorsmith.passes.fuse.matching import constant
from tensorsmith.passes.split.slicing import take, take_optional


def read_in_place(node: ir.Node) -> None:
    layer, build = packed_attention.read(node), Builder.before(node)
    (query, first), (key, second), (value, third) = (
        _uncut(build, x) for x in (layer.query, layer.key, layer.value)
    )
    moved = replace(layer, query=query, key=key, value=value, starts=(first, second, third))
    replace_node(node, [packed_attention.write(build, moved)])


def _uncut(build: Builder, x: ir.Value) -> tuple[ir.Value, int]:
    """The matrix that `x` is some columns of, and the first of them."""
    if (rows := _rows_taken(x)) and producer(rows.inputs[0], "Split"):
        whole, start = _uncut(build, required(rows, 0))
        taken = build.Gather(whole, rows.inputs[1])
        taken.type, taken.shape = x.type, x.shape and whole.shape and ir.Shape([x.shape[0], whole.shape[1]])
        return taken, start
    split = producer(x, "Split")
    if split is None or split.attributes.get_int("axis") != 1 or len(split.inputs) < 2:
        return x, 0
    widths = constant(split.inputs[1])
    return (x, 0) if widths is None else (required(split, 0), int(widths[: split.outputs.index(x)].sum()))


def _rows_taken(x: ir.Value) -> ir.Node | None:
    node = producer(x, "Gather")
    return node if node and node.attributes.get_int("axis", 0) == 0 else None


def project_fewer_queries(node: ir.Node) -> bool:
    """Parts the queries from a layer that gives them, then keys and values, for more tokens than are asked."""
    layer, rows = packed_attention.read(node), _rows_taken(required(node, 0))
    whole, cut = layer.key, layer.shape.widths[0]
    if rows is None or not rows.inputs[0] is layer.value is whole or len(layer.query.uses()) > 1:
        return False
    maker = whole.producer()
    if maker is None or not linear.matches(maker) or set(whole.consumers()) != {node, rows}:
        return False
    joined = linear.read(maker)
    edges = list(itertools.accumulate(part.width for part in joined.parts))
    if joined.addend or joined.residual or joined.activation != "none" or len(joined.weight.uses()) > 1:
        return False
    if layer.starts[0] or min(layer.starts[1:]) < cut or cut not in edges:
        return False

    build, count = Builder.before(maker), edges.index(cut) + 1

    def part(x: ir.Value, columns: range, parts: tuple[linear.Part, ...]) -> ir.Value:
        scales, bias = (take_optional(build, each, 0, [columns]) for each in (joined.scales, joined.bias))
        weight = take(build, joined.weight, 0, [columns])
        return linear.write(build, replace(joined, x=x, weight=weight, scales=scales, bias=bias, parts=parts))

    asked = build.Gather(joined.x, rows.inputs[1])
    asked.type, asked.shape = (
        whole.type,
        layer.query.shape and ir.Shape([layer.query.shape[0], joined.in_features]),
    )
    query = part(asked, range(cut), joined.parts[:count])
    rest = part(joined.x, range(cut, joined.columns), joined.parts[count:])
    starts = (0, *(start - cut for start in layer.starts[1:]))
    moved = replace(layer, query=query, key=rest, value=rest, starts=starts)
    replace_value(node.outputs[0], packed_attention.write(Builder.before(node), moved))
    return True
