"""`DistinctRows`: drops each row that is, in every input, equal to the row before it.

It gives `owners`, int64 `[rows]`, and then each input without those rows. Row `r` is row `owners[r]` of those. Its
attributes are lists with an entry for each input: `roles` and `cut_by`.

A kernel may compare bits, so whether NaN repeats NaN, or 0 repeats -0, is left open.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from enum import IntEnum

import numpy as np
import onnx_ir as ir

from tensorsmith.dialect import DOMAIN
from tensorsmith.dialect.embedding_bag import bag_of_each
from tensorsmith.graph.builder import Builder, required

OP_TYPE = "DistinctRows"
INT64 = ir.DataType.INT64


class Role(IntEnum):
    """All but the first cut other inputs into bags."""

    VALUES = 0
    OFFSETS = 1
    OFFSETS_WITH_LAST = 2
    LENGTHS = 3


@dataclass(frozen=True)
class Column:
    value: ir.Value
    """Its type and rank are known. Its first axis counts rows, unless it is `cut_by` another."""
    role: Role = Role.VALUES
    cut_by: int = -1
    """For a flat input whose rows are bags, the place of the input that cuts it."""


def matches(node: ir.Node) -> bool:
    return node.domain == DOMAIN and node.op_type == OP_TYPE


def read(node: ir.Node) -> list[Column]:
    pairs = zip(node.attributes["roles"].as_ints(), node.attributes["cut_by"].as_ints(), strict=True)
    return [Column(required(node, index), Role(role), cut_by) for index, (role, cut_by) in enumerate(pairs)]


def write(build: Builder, columns: Sequence[Column]) -> Sequence[ir.Value]:
    values = [each.value for each in columns]
    attributes = {"roles": [int(each.role) for each in columns], "cut_by": [each.cut_by for each in columns]}
    outputs = build.node(OP_TYPE, values, attributes, domain=DOMAIN, outputs=1 + len(values)).outputs
    outputs[0].dtype, outputs[0].shape = INT64, ir.Shape([None])
    for value, output in zip(values, outputs[1:], strict=True):
        output.type, output.shape = value.type, value.shape and ir.Shape([None, *value.shape.dims[1:]])
    return outputs


def define(build: Builder, node: ir.Node) -> list[ir.Value]:
    columns = read(node)
    zero, one = build.constant(0, np.int64), build.constant(1, np.int64)

    def numbers(x: ir.Value) -> ir.Value:
        return build.Range(zero, build.Gather(build.Shape(x), zero), one)

    def changes(x: ir.Value, distance: ir.Value) -> ir.Value:
        """1 where an element differs from the one that far before it."""
        earlier = build.Gather(x, build.Max(build.Sub(numbers(x), distance), zero))
        return build.Cast(build.Not(build.Equal(x, earlier)), to=INT64)

    lengths = {
        each.cut_by: _lengths(build, columns[each.cut_by], each.value) for each in columns if each.cut_by >= 0
    }
    bags: dict[int, ir.Value] = {}
    counts = []
    for index, each in enumerate(columns):
        if each.cut_by >= 0:
            sizes = lengths[each.cut_by]
            bag = bags[index] = bag_of_each(build, build.CumSum(sizes, zero, exclusive=1), each.value)
            changed = changes(each.value, build.Gather(sizes, bag))
            counts.append(build.ScatterElements(changes(sizes, one), bag, changed, reduction="add"))
        elif each.role == Role.VALUES:
            changed = build.Flatten(changes(each.value, one), axis=1)
            counts.append(build.ReduceSum(changed, build.ints(1), keepdims=0))
    new = build.Equal(numbers(counts[0]), zero)
    for count in counts:
        new = build.Or(new, build.Greater(count, zero))

    outputs = [build.Sub(build.CumSum(build.Cast(new, to=INT64), zero), one)]
    for index, each in enumerate(columns):
        if each.role == Role.VALUES:
            kept = build.Gather(new, bags[index]) if index in bags else new
            outputs.append(build.Compress(each.value, kept, axis=0))
            continue
        cuts = build.Compress(lengths[index], new, axis=0)
        if each.role == Role.OFFSETS_WITH_LAST:
            cuts = build.Concat(cuts, build.ints(0), axis=0)
        if each.role != Role.LENGTHS:
            cuts = build.CumSum(cuts, zero, exclusive=1)
        outputs.append(build.Cast(cuts, to=each.value.dtype))
    return outputs


def _lengths(build: Builder, cuts: Column, flat: ir.Value) -> ir.Value:
    edges = build.Cast(cuts.value, to=INT64)
    if cuts.role == Role.LENGTHS:
        return edges
    if cuts.role == Role.OFFSETS:
        edges = build.Concat(edges, build.Shape(flat), axis=0)
    ends = build.Slice(edges, build.ints(1), build.Shape(edges))
    return build.Sub(ends, build.Slice(edges, build.ints(0), build.ints(-1)))
