"""`EmbeddingBag`: one or more table lookups, each pooled or not, with float32 outputs.

Its inputs are each lookup's table, ids, then offsets and weights where it has them. Its integer attributes
are lists with one entry for each lookup: `dims`, `padding`, `has_offsets`, `last_offset`, `has_weights` and
`beside_previous`. A native kernel cannot read a list of strings, so lookup N has its own `name_N`, `format_N`,
`pooling_N` and `source_N`. Only a lookup in a slice of a table has `first_row_N` and `total_rows_N`, and only one
in a table file has `stored_N`.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Literal, cast

import numpy as np
import onnx_ir as ir

from tensorsmith.dialect import DOMAIN, LOOKUP_NODE
from tensorsmith.dialect.table_formats import TableFormat, gather_rows
from tensorsmith.graph.builder import Builder, required, tensor_of
from tensorsmith.graph.tensors import dims

OP_TYPE = "EmbeddingBag"

Pooling = Literal["none", "sum", "mean", "max"]


@dataclass(frozen=True)
class Lookup:
    """One feature, with the meaning of `torch.nn.EmbeddingBag`, or of `nn.Embedding` when not pooled.

    Not pooled, ids of any shape give that shape plus `[dim]`. Pooled with `offsets`, flat ids give
    `[bags, dim]`. Pooled without, each run along the last axis of the ids is a bag, and `dim` takes that
    axis's place. A bag with nothing in it is zero. Ids and offsets are int32 or int64, and an id outside the
    table or an offset out of order is an error.
    """

    name: str
    """The table's module path, or its initializer's name in an ONNX source."""
    table: ir.Value
    ids: ir.Value
    dim: int
    format: TableFormat = "fp32"
    pooling: Pooling = "none"
    offsets: ir.Value | None = None
    last_offset: bool = False
    """The offsets end with the number of ids."""
    weights: ir.Value | None = None
    """float32 in the shape of the ids, with `sum` only."""
    padding: int = -1
    """An id that pooling leaves out and does not count, or -1."""
    source: str = ""
    """The model's inputs that the ids come from, for error messages."""
    beside_previous: bool = False
    """It has no output of its own: its result extends the previous lookup's along the last axis."""
    first_row: int = 0
    total_rows: int = 0
    """If not 0, `table` is a slice, which may be empty: the rows from `first_row` on, of a table of this many.

    Ids and `padding` still count in the whole table. An id outside the slice counts in its bag, but its row is
    zeros, or minus infinity for `max`. So the slices' results add up to the whole's, or have it as their maximum.
    """
    stored: int | None = None
    """Set by the `cpu` target alone: the number of the table file that has the rows. `table` then has no columns."""

    @property
    def rows(self) -> int:
        """Of the whole table."""
        return self.total_rows or self.held_rows

    @property
    def held_rows(self) -> int:
        return dims(tensor_of(self.table))[0]


def matches(node: ir.Node) -> bool:
    return node.domain == DOMAIN and node.op_type == OP_TYPE


def read(node: ir.Node) -> list[Lookup]:
    def ints(name: str) -> Sequence[int]:
        return node.attributes[name].as_ints()

    def text(name: str, index: int) -> str:
        return node.attributes[f"{name}_{index}"].as_string()

    inputs = (required(node, index) for index in range(len(node.inputs)))
    return [
        Lookup(
            name=text("name", i),
            table=next(inputs),
            ids=next(inputs),
            offsets=next(inputs) if ints("has_offsets")[i] else None,
            weights=next(inputs) if ints("has_weights")[i] else None,
            dim=dim,
            format=cast(TableFormat, text("format", i)),
            pooling=cast(Pooling, text("pooling", i)),
            last_offset=bool(ints("last_offset")[i]),
            padding=ints("padding")[i],
            source=text("source", i),
            beside_previous=bool(ints("beside_previous")[i]),
            first_row=node.attributes.get_int(f"first_row_{i}", 0),
            total_rows=node.attributes.get_int(f"total_rows_{i}", 0),
            stored=node.attributes.get_int(f"stored_{i}"),
        )
        for i, dim in enumerate(ints("dims"))
    ]


def by_output(lookups: Sequence[Lookup]) -> list[list[Lookup]]:
    """The lookups that make up each output, from left to right."""
    outputs: list[list[Lookup]] = []
    for lookup in lookups:
        if not lookup.beside_previous:
            outputs.append([])
        outputs[-1].append(lookup)
    return outputs


def write(build: Builder, lookups: Sequence[Lookup]) -> Sequence[ir.Value]:
    inputs = [
        value
        for each in lookups
        for value in (each.table, each.ids, each.offsets, each.weights)
        if value is not None
    ]
    attributes: dict[str, list[int] | int | str] = {
        "dims": [each.dim for each in lookups],
        "padding": [each.padding for each in lookups],
        "has_offsets": [int(each.offsets is not None) for each in lookups],
        "last_offset": [int(each.last_offset) for each in lookups],
        "has_weights": [int(each.weights is not None) for each in lookups],
        "beside_previous": [int(each.beside_previous) for each in lookups],
    }
    for i, each in enumerate(lookups):
        texts = {"name": each.name, "format": each.format, "pooling": each.pooling, "source": each.source}
        attributes.update({f"{key}_{i}": text for key, text in texts.items()})
        if each.total_rows:
            attributes |= {f"first_row_{i}": each.first_row, f"total_rows_{i}": each.total_rows}
        if each.stored is not None:
            attributes[f"stored_{i}"] = each.stored
    groups = by_output(lookups)
    node = build.node(OP_TYPE, inputs, attributes, domain=DOMAIN, outputs=len(groups))
    for group, output in zip(groups, node.outputs, strict=True):
        output.dtype = ir.DataType.FLOAT
        output.shape = output_shape(group[0], sum(lookup.dim for lookup in group))
    return node.outputs


def output_shape(lookup: Lookup, width: int) -> ir.Shape | None:
    if lookup.offsets is not None:
        known = lookup.offsets.shape is not None and not lookup.last_offset
        return ir.Shape([lookup.offsets.shape[0] if known and lookup.offsets.shape else None, width])
    if lookup.ids.shape is None:
        return None
    leading = lookup.ids.shape.dims
    return ir.Shape([*(leading if lookup.pooling == "none" else leading[:-1]), width])


def define(build: Builder, node: ir.Node) -> list[ir.Value]:
    results = [[define_lookup(build, lookup) for lookup in group] for group in by_output(read(node))]
    return [parts[0] if len(parts) == 1 else build.Concat(*parts, axis=-1) for parts in results]


def define_lookup(
    build: Builder, lookup: Lookup, fetch: Callable[[ir.Value], ir.Value] | None = None
) -> ir.Value:
    """`fetch` gives the float32 rows for a list of ids, where the table is in no table format."""
    ids = build.Cast(lookup.ids, to=ir.DataType.INT64)
    flat = build.Reshape(ids, build.ints(-1))
    # Gather would count a negative id from the end. Moved below that range, it is the error that it should be.
    checked = build.Where(build.Less(flat, build.ints(0)), build.Sub(flat, build.ints(lookup.rows)), flat)
    fetch = fetch or partial(gather_rows, build, lookup.table, lookup.format, lookup.dim)
    neutral = -np.inf if lookup.pooling == "max" else 0.0
    rows = _rows_of_slice(build, lookup, checked, fetch, neutral) if lookup.total_rows else fetch(checked)
    # A table that the model computes has no name, and its number of rows is not known.
    for gather in checked.consumers() if lookup.name else ():
        if gather.op_type == "Gather" or not lookup.total_rows:
            gather.name = build.fresh(f"{LOOKUP_NODE}{lookup.name}")
    if lookup.weights is not None:
        rows = build.Mul(rows, _column(build, build.Reshape(lookup.weights, build.ints(-1))))

    def by_id(values: ir.Value, width: int) -> ir.Value:
        return build.Reshape(values, build.Concat(build.Shape(ids), build.ints(width), axis=0), allowzero=1)

    if lookup.pooling == "none":
        return by_id(rows, lookup.dim)

    zero, one = build.constant(0, np.float32), build.constant(1, np.float32)
    kept = _column(build, build.Not(build.Equal(flat, build.ints(lookup.padding))))
    if lookup.padding >= 0:
        rows = build.Where(kept, rows, build.constant(neutral, np.float32))
    bag_of = None if lookup.offsets is None else _bag_of_each_id(build, lookup, flat)

    def pool(values: ir.Value, width: int, largest: bool = False) -> ir.Value:
        if bag_of is None:
            shaped = by_id(values, width)
            # A non-negative axis, since ONNX Runtime ignores a negative one when the input is empty.
            axis = build.Sub(build.Shape(build.Shape(ids)), build.ints(1))
            if lookup.ids.shape is not None:
                axis = build.ints(len(lookup.ids.shape) - 1)
            return (build.ReduceMax if largest else build.ReduceSum)(shaped, axis, keepdims=0)
        bags, index = bag_of
        start = build.constant(-np.inf if largest else 0.0, np.float32)
        empty = build.Expand(start, build.Concat(bags, build.ints(width), axis=0))
        # ScatterND would be shorter, but ONNX Runtime's threads race on repeated indices in it.
        spread = build.Expand(index, build.Shape(values))
        return build.ScatterElements(empty, spread, values, axis=0, reduction="max" if largest else "add")

    pooled = pool(rows, lookup.dim, largest=lookup.pooling == "max")
    if lookup.pooling == "sum":
        return pooled
    counts = pool(build.Cast(kept, to=ir.DataType.FLOAT), 1)
    if lookup.pooling == "mean":
        return build.Div(pooled, build.Max(counts, one))
    return build.Where(build.Greater(counts, zero), pooled, zero)


def _rows_of_slice(
    build: Builder, lookup: Lookup, ids: ir.Value, fetch: Callable[[ir.Value], ir.Value], neutral: float
) -> ir.Value:
    # A table of no columns takes no memory, and refuses the same ids as the whole one.
    nothing = build.Gather(build.constant(np.empty((lookup.total_rows, 0)), np.float32), ids)
    return build.Concat(held_rows(build, lookup, ids, fetch, neutral), nothing, axis=1)


def held_rows(
    build: Builder, lookup: Lookup, ids: ir.Value, fetch: Callable[[ir.Value], ir.Value], neutral: float
) -> ir.Value:
    """The rows of a slice for a list of the whole table's ids, and `neutral` for those that lie elsewhere."""
    absent, zero = build.constant(neutral, np.float32), build.ints(0)
    if not lookup.held_rows:
        return build.Expand(absent, build.Concat(build.Shape(ids), build.ints(lookup.dim), axis=0))
    own = build.Sub(ids, build.ints(lookup.first_row))
    held = build.And(build.GreaterOrEqual(own, zero), build.Less(own, build.ints(lookup.held_rows)))
    return build.Where(_column(build, held), fetch(build.Where(held, own, zero)), absent)


def _bag_of_each_id(build: Builder, lookup: Lookup, flat: ir.Value) -> tuple[ir.Value, ir.Value]:
    """The number of bags, and as a column each id's bag."""
    starts = build.Cast(lookup.offsets, to=ir.DataType.INT64)
    if lookup.last_offset:
        starts = build.Slice(starts, build.ints(0), build.ints(-1))
    return build.Shape(starts), _column(build, bag_of_each(build, starts, flat))


def bag_of_each(build: Builder, starts: ir.Value, flat: ir.Value) -> ir.Value:
    """For each element of `flat`, the number of bags begun up to it, less one."""
    count, bags, one = build.Shape(flat), build.Shape(starts), build.ints(1)
    none_begun = build.Expand(build.constant(0, np.int64), build.Add(count, one))
    begun = build.ScatterElements(
        none_begun, starts, build.Expand(build.constant(1, np.int64), bags), reduction="add"
    )
    running = build.Slice(build.CumSum(begun, build.constant(0, np.int64)), build.ints(0), count)
    return build.Sub(running, one)


def _column(build: Builder, values: ir.Value) -> ir.Value:
    return build.Unsqueeze(values, build.ints(1))
