"""The nodes that read only some tokens of `[sequences, length, features]`: they pick a few, or mask the rest."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from tensorsmith.dialect import DOMAIN, distinct_rows
from tensorsmith.dialect.packed_attention import marks
from tensorsmith.graph.builder import Builder, operand, producer, required
from tensorsmith.passes.fuse.matching import constant, is_op, stored
from tensorsmith.passes.fuse.sizes import Sizes
from tensorsmith.passes.fuse.symbols import Dims
from tensorsmith.passes.less_work.tokens.attention import any_along
from tensorsmith.passes.less_work.tokens.layouts import Layout, laid_out
from tensorsmith.passes.less_work.tokens.places import Places, every_place, in_order


@dataclass(frozen=True, eq=False)
class Pick:
    """It indexes the first two axes alone. Given a table of places instead, it says which it reads."""

    node: ir.Node
    layout: Layout
    changes: dict[str, int]
    index: int = 0

    @property
    def guides(self) -> list[ir.Value]:
        """What decides which tokens it reads."""
        return list(filter(None, self.node.inputs[1:]))

    def needed(self, build: Builder, grid: ir.Value) -> ir.Value:
        return marks(build, build.Reshape(self._apply(build, every_place(build, grid)), build.ints(-1)), grid)

    def write(self, build: Builder, places: Places, packed: ir.Value) -> ir.Value:
        return build.Gather(packed, self._apply(build, build.Reshape(places.rows, places.grid, allowzero=1)))

    def _apply(self, build: Builder, table: ir.Value) -> ir.Value:
        inputs = [in_order(build, table, self.layout), *self.node.inputs[1:]]
        return build.node(self.node.op_type, inputs, {**self.node.attributes, **self.changes}).outputs[0]


@dataclass(frozen=True, eq=False)
class Masking:
    """It takes nothing from input `index` where `mask` is zero or, if `inverted`, true."""

    node: ir.Node
    layout: Layout
    index: int
    mask: ir.Value
    rank: int
    other_axis: int = 2
    """The one of three axes of `mask` that does not count tokens."""
    inverted: bool = False

    @property
    def guides(self) -> list[ir.Value]:
        return [self.mask]

    def needed(self, build: Builder, grid: ir.Value) -> ir.Value:
        flags = self.mask
        if flags.dtype != ir.DataType.BOOL:
            flags = build.Not(build.Equal(flags, build.CastLike(build.constant(0, np.float32), flags)))
        flags = build.Not(flags) if self.inverted else flags
        flags = flags if self.rank == 3 else build.Unsqueeze(flags, build.ints(*range(3 - self.rank)))
        return build.Expand(in_order(build, any_along(build, flags, self.other_axis), self.layout), grid)

    def write(self, build: Builder, places: Places, packed: ir.Value) -> ir.Value:
        inputs = list(self.node.inputs)
        inputs[self.index] = places.unpack(packed, self.layout)
        return build.node(self.node.op_type, inputs).outputs[0]


Reader = Pick | Masking


class Readers:
    def __init__(self, graph: ir.Graph, sizes: Sizes) -> None:
        self._sizes = sizes
        self._grids: set[Dims] = set()
        self._given, self._learned = set(graph.inputs), set[ir.Value]()
        for node in graph:
            inputs = [] if is_op(node, "Shape", "Size") else list(filter(None, node.inputs))
            layer = node.domain == DOMAIN and not distinct_rows.matches(node)
            if layer or is_op(node, "Attention") or self._learned.intersection(inputs):
                self._learned.update(node.outputs)
            elif self._given.intersection(inputs):
                self._given.update(node.outputs)
            if is_op(node, "Attention") and len(dims := sizes.of(required(node, 0)) or ()) > 2:
                self._grids.add((dims[0], dims[-2]))

    def pick(self, node: ir.Node) -> Pick | None:
        if not is_op(node, "Gather", "Slice", "GatherND") or not (layout := self._layout(node, 0)):
            return None
        if node.op_type == "Gather":
            axis = node.attributes.get_int("axis", 0) % 3
            return Pick(node, layout, {"axis": axis}) if axis < 2 else None
        if node.op_type == "Slice":
            axes = constant(operand(node, 3))
            return Pick(node, layout, {}) if axes is not None and set(axes.tolist()) <= {0, 1} else None
        depth = 2 - node.attributes.get_int("batch_dims", 0)
        return Pick(node, layout, {}) if (self._sizes.of(required(node, 1)) or ())[-1:] == (depth,) else None

    def masking(self, node: ir.Node) -> Masking | None:
        """A mask is what follows from the model's inputs without passing through a layer."""
        if not is_op(node, "Mul", "Where", "MatMul"):
            return None
        pairs = {"Mul": [(0, 1), (1, 0)], "Where": [(1, 0), (2, 0)], "MatMul": [(1, 0)]}[node.op_type]
        for index, other in pairs:
            x, mask, layout = required(node, index), required(node, other), self._layout(node, index)
            if not layout or x not in self._learned or mask not in self._given or stored(mask) is not None:
                continue
            if node.op_type == "MatMul":
                dims = self._sizes.of(mask) or ()
                if len(dims) == 3 and dims[::2] == (self._sizes.of(x) or ())[:2]:
                    return Masking(node, layout, index, mask, 3, other_axis=1)
            elif self._sizes.same(x, node.outputs[0]):
                # A cast keeps a zero zero, but may make one of a fraction.
                while step := producer(mask, "Expand", *["Cast"] * (index != 2)):
                    mask = required(step, 0)
                if rank := self._sizes.rank(mask):
                    return Masking(node, layout, index, mask, rank, inverted=index == 2)
        return None

    def _layout(self, node: ir.Node, index: int) -> Layout | None:
        """Either order of the two axes gives the right answers, but only attention's lets it be packed."""
        x = required(node, index)
        if x.dtype != ir.DataType.FLOAT or len(dims := self._sizes.of(x) or ()) != 3:
            return None
        swapped = dims[:2] not in self._grids and dims[1::-1] in self._grids
        return laid_out(dims, int(swapped), int(not swapped))
