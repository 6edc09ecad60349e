"""Writes the nodes that number some tokens of a padded batch, and that move values to and from their packed form."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cached_property

import numpy as np
import onnx_ir as ir

from tensorsmith.dialect.packed_attention import unpack
from tensorsmith.graph.builder import Builder
from tensorsmith.passes.less_work.tokens.layouts import (
    POSITIONS,
    SEQUENCES,
    Layout,
    Token,
    packed_dims,
    tokens_in,
    width,
)


class Places:
    """The tokens that `marked`, a bool `[sequences, length]`, is true for. Without it, all of them."""

    def __init__(self, build: Builder, grid: ir.Value, marked: ir.Value | None) -> None:
        self._build, self.grid, self._marked = build, grid, marked
        self.count = build.fresh("tokens")
        """The name of the packed axis."""

    @cached_property
    def places(self) -> ir.Value:
        build = self._build
        if self._marked is None:
            places = build.Reshape(every_place(build, self.grid), build.ints(-1))
        else:
            places = build.Squeeze(build.NonZero(build.Reshape(self._marked, build.ints(-1))), build.ints(0))
        places.dtype, places.shape = ir.DataType.INT64, ir.Shape([self.count])
        return places

    @cached_property
    def rows(self) -> ir.Value:
        """For each place, in a list, its row in a packed value. It means nothing for a place that is left out."""
        build = self._build
        if self._marked is None:
            return self.places
        ones = build.Cast(build.Reshape(self._marked, build.ints(-1)), to=ir.DataType.INT64)
        return build.CumSum(ones, build.constant(0, np.int64), exclusive=1)

    def index(self, tokens: Sequence[Token]) -> ir.Value:
        """Each token's number along an axis that is made of just these coordinates."""
        kinds = tuple(token.kind for token in tokens)
        return self._build.once((self, kinds), lambda: self._index(kinds))

    def _index(self, kinds: tuple[int, ...]) -> ir.Value:
        build = self._build
        if kinds == (SEQUENCES, POSITIONS):
            return self.places
        if len(kinds) == 1:
            index = (build.Div if kinds == (SEQUENCES,) else build.Mod)(self.places, self._size(POSITIONS))
        else:
            runs = build.Mul(self._index((POSITIONS,)), self._size(SEQUENCES))
            index = build.Add(runs, self._index((SEQUENCES,)))
        index.dtype, index.shape = ir.DataType.INT64, ir.Shape([self.count])
        return index

    def _size(self, kind: int) -> ir.Value:
        return self._build.Gather(self.grid, self._build.ints(kind))

    def pack(self, value: ir.Value, layout: Layout) -> ir.Value:
        """`layout` may lack one of the coordinates, along which `value` is then repeated."""
        build, dtype, tokens = self._build, value.dtype, tokens_in(*layout)
        factors = [factor for axis in layout for factor in axis]
        order = sorted(range(len(factors)), key=lambda at: isinstance(factors[at], int))
        if order != sorted(order):
            sizes = [build.ints(each) if isinstance(each, int) else self._size(each.kind) for each in factors]
            value = build.Transpose(
                build.Reshape(value, build.Concat(*sizes, axis=0), allowzero=1), perm=order
            )
        value = build.Reshape(value, build.ints(-1, *packed_dims(layout)))
        if self._marked is not None or [token.kind for token in tokens] != [SEQUENCES, POSITIONS]:
            value = build.Gather(value, self.index(tokens))
        return self.described(value, dtype, packed_dims(layout))

    def unpack(self, packed: ir.Value, layout: Layout) -> ir.Value:
        """For a layout of two coordinates and then the features. A token that was left out is zeros."""
        padded = unpack(self._build, packed, self.places, self.grid, width(layout[2]))
        return in_order(self._build, padded, layout, 2)

    def described(self, value: ir.Value, dtype: ir.DataType | None, dims: Sequence[int]) -> ir.Value:
        value.type = None if dtype is None else ir.TensorType(dtype)
        value.shape = ir.Shape([self.count, *dims])
        return value


def every_place(build: Builder, grid: ir.Value) -> ir.Value:
    """int64 `[sequences, length]`."""
    zero, one = build.constant(0, np.int64), build.constant(1, np.int64)
    return build.Reshape(build.Range(zero, build.ReduceProd(grid, keepdims=0), one), grid, allowzero=1)


def in_order(build: Builder, value: ir.Value, layout: Layout, *rest: int) -> ir.Value:
    """Swaps the first two axes if `layout` has the positions first. `rest` are the other axes."""
    return value if tokens_in(*layout)[0].kind == SEQUENCES else build.Transpose(value, perm=[1, 0, *rest])


def reshaped(build: Builder, packed: ir.Value, dims: Sequence[int]) -> ir.Value:
    """With `dims` after its first axis."""
    if packed.shape is not None and list(packed.shape.dims[1:]) == list(dims):
        return packed
    result = build.Reshape(packed, build.ints(0, *dims))
    result.type, result.shape = packed.type, packed.shape and ir.Shape([packed.shape[0], *dims])
    return result
