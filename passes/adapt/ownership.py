"""Proves which row of the batch each row of a value belongs to, by following the batch axis from the inputs."""

from __future__ import annotations

from dataclasses import replace

import numpy as np
import onnx_ir as ir

from tensorsmith.dialect import embedding_bag
from tensorsmith.graph.builder import MODULE, Builder, has_subgraph, producer, required
from tensorsmith.passes.adapt.raw_sizes import RawSizes
from tensorsmith.passes.adapt.rules import Rows, follow
from tensorsmith.passes.fuse.matching import is_op
from tensorsmith.passes.fuse.symbols import Size


class Ownership:
    """A value has known rows, has lost them, or owes nothing to any row.

    Sizes alone prove nothing: a batch that is sorted or reversed keeps its size.
    """

    def __init__(self, model: ir.Model, batch_axis: str | None) -> None:
        self._batch, self._sizes, self._build = batch_axis, RawSizes(model), Builder(model.graph)
        self._rows: dict[ir.Value, Rows] = {}
        self._lost: dict[ir.Value, str] = {}
        """Where each value lost its rows."""
        if batch_axis is None:
            return
        for value in model.graph.inputs:
            self._adopt(value)
        for node in filter(embedding_bag.matches, model.graph):
            for lookup in embedding_bag.read(node):
                self._adopt_offsets(lookup.offsets)
        for node in model.graph:
            self._visit(node)

    def obstacle(self, x: ir.Value) -> str | None:
        """Why a layer on `x` cannot give each row its own adapter, if it cannot."""
        if self._batch is None:
            return None
        if x in self._lost:
            return f"its input cannot be traced to rows of the batch beyond {self._lost[x]}"
        if (rows := self._rows.get(x)) is None:
            return "its input is shared by all rows of the batch"
        if rows.axis + 1 == self._sizes.rank(x):
            return "it sums over the rows of the batch"
        if isinstance(rows.stride, str) and self._repeats(x) is None:
            return "its input folds the batch between two axes of unknown size"
        return None

    def plain_axis(self, value: ir.Value) -> int | None:
        """The axis that has one place for each row of the batch, in order, if there is one."""
        if (rows := self._rows.get(value)) is None or rows.stride != 1 or rows.picks is not None:
            return None
        return rows.axis if self._layout(value)[1] == rows.count else None

    def describe(self, layer: ir.Node, slots: ir.Value) -> tuple[int | None, ir.Value | None]:
        """The `axis` and `owners` for a `Linear` with no obstacle. `slots` has an entry for each row.

        Ask in the graph's order, since layers with one layout share their owners.
        """
        x = required(layer, 0)
        if self._batch is None:
            return None, None
        rows, dims = self._rows[x], self._sizes.of(x) or ()
        axis = rows.axis - len(dims)
        if rows.stride == 1 and dims[axis] == rows.count:
            return axis, rows.picks
        self._build.anchor = layer
        return axis, self._build.once(self._layout(x), lambda: self._write_owners(x, slots))

    def _layout(self, value: ir.Value) -> tuple[Rows, Size]:
        rows = self._rows[value]
        return replace(rows, axis=0), (self._sizes.of(value) or ())[rows.axis]

    def _repeats(self, x: ir.Value) -> int | None:
        """How many times the axis runs through all the rows."""
        rows, size = self._layout(x)
        symbols = self._sizes.symbols
        repeats = symbols.quotient(size, symbols.product([rows.stride, rows.count]))
        return repeats if isinstance(repeats, int) else None

    def _write_owners(self, x: ir.Value, slots: ir.Value) -> ir.Value:
        rows, build = self._rows[x], self._build
        zero, one = (build.constant(number, np.int64) for number in (0, 1))
        size = build.Gather(build.Shape(x), build.constant(rows.axis, np.int64))
        count = build.Max(build.Size(slots if rows.picks is None else rows.picks), one)
        if isinstance(rows.stride, int):
            stride = build.constant(rows.stride, np.int64)
        else:
            runs = build.Mul(count, build.constant(self._repeats(x), np.int64))
            stride = build.Max(build.Div(size, runs), one)
        owners = build.Mod(build.Div(build.Range(zero, size, one), stride), count)
        owners = owners if rows.picks is None else build.Gather(rows.picks, owners)
        owners.dtype = ir.DataType.INT64
        return owners

    def _adopt(self, value: ir.Value) -> None:
        """An input with the batch axis, or something that owes nothing to any row and is spread over them all."""
        dims = self._sizes.of(value) or ()
        if self._batch is not None and dims.count(self._batch) == 1:
            self._rows[value] = Rows(dims.index(self._batch), 1, self._batch)

    def _adopt_offsets(self, offsets: ir.Value | None) -> None:
        """Offsets count rows, whatever their axis is named."""
        while node := producer(offsets, "Cast", "Identity"):
            offsets = required(node, 0)
        if offsets is not None and offsets.is_graph_input() and (dims := self._sizes.of(offsets)):
            self._rows[offsets] = Rows(0, 1, dims[0])

    def _visit(self, node: ir.Node) -> None:
        inputs = [] if is_op(node, "Shape", "Size") else list(filter(None, node.inputs))
        inputs = inputs[:1] if is_op(node, "CastLike") else inputs
        earlier = next((self._lost[value] for value in inputs if value in self._lost), None)
        free = not (earlier or has_subgraph(node) or any(value in self._rows for value in inputs))
        for index, value in enumerate(node.outputs):
            known = self._sizes.of(value) is not None
            if free:
                self._adopt(value)
            elif known and (rows := follow(self._sizes, self._rows, node, index)):
                self._rows[value] = rows
            else:
                module = node.metadata_props.get(MODULE)
                self._lost[value] = earlier or f"a {node.op_type}{f' in {module}' if module else ''}"
