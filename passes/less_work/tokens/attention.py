"""What `Attention` needs of a batch's tokens, and its form on packed ones."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from tensorsmith.dialect import packed_attention
from tensorsmith.dialect.packed_attention import Heads, PackedAttention
from tensorsmith.graph.builder import Builder, Operand, operand, required
from tensorsmith.passes.fuse.editor import NearMiss
from tensorsmith.passes.fuse.sizes import Sizes
from tensorsmith.passes.less_work.tokens.layouts import Layout, grid_of, laid_out, packed_dims
from tensorsmith.passes.less_work.tokens.places import Places, reshaped

HIDING_GAP = 5000.0
"""A key whose mask is this far below the best of its row has no weight. Models mask with -10,000 or less."""


@dataclass(frozen=True)
class Attending:
    operands: tuple[Layout, ...]
    """Of the queries, keys and values."""
    result: Layout
    heads: Heads
    mask: Operand
    mask_rank: int

    def write(self, build: Builder, xs: list[ir.Value], queries: Places, keys: Places) -> ir.Value:
        q, k, v = (reshaped(build, x, [width]) for x, width in zip(xs, self.heads.widths, strict=True))
        layer = PackedAttention(q, k, v, queries.places, keys.places, keys.grid, self.heads, self.mask)
        return reshaped(build, packed_attention.write(build, layer), packed_dims(self.result))


def read_attention(sizes: Sizes, node: ir.Node, wanted: Layout) -> Attending:
    """Raises `NearMiss` with what the node does that ties a token to all the others."""
    attributes, mask = node.attributes, operand(node, 3)
    if attributes.get_int("is_causal") or attributes.get_float("softcap"):
        raise NearMiss("is causal, or caps its scores")
    if len(node.outputs) > 1 or any(value is not None for value in node.inputs[4:]):
        raise NearMiss("has a cache, or gives out its scores")
    values = [*(required(node, index) for index in range(3)), node.outputs[0]]
    shapes = [sizes.of(value) or () for value in values]
    mask_dims = () if mask is None else sizes.of(mask)
    if (
        any(value.dtype != ir.DataType.FLOAT for value in values)
        or (mask is not None and mask.dtype not in (ir.DataType.FLOAT, ir.DataType.BOOL))
        or attributes.get_int("softmax_precision", ir.DataType.FLOAT) != ir.DataType.FLOAT
    ):
        raise NearMiss("does not compute in float32")
    found = [layout for dims in shapes if len(dims) > 2 and (layout := laid_out(dims, 0, len(dims) - 2))]
    if len(found) < len(shapes) or mask_dims is None:
        raise NearMiss("has heads or a mask of unknown size")
    if len(set(map(grid_of, found))) > 1 or found[3] != wanted:
        raise NearMiss("is not known to have the same tokens for its queries, keys and result")
    # From operator set 24 on, the keys beyond a short mask are hidden.
    if mask is not None and sizes.opset > 23 and mask_dims[-1:] != grid_of(wanted)[1:]:
        raise NearMiss("has a mask that may be shorter than its keys")

    q, k, v = map(packed_dims, found[:3])
    if len(q) == 2:
        heads, kv_heads, size, value_size = q[0], k[0], q[1], v[1]
    else:
        heads, kv_heads = attributes["q_num_heads"].as_int(), attributes["kv_num_heads"].as_int()
        size, value_size = q[0] // heads, v[0] // kv_heads
    shape = Heads(heads, kv_heads, size, value_size, attributes.get_float("scale", size**-0.5))
    return Attending(tuple(found[:3]), wanted, shape, mask, len(mask_dims))


def visible_keys(build: Builder, mask: ir.Value, rank: int) -> ir.Value:
    """bool `[sequences or 1, length]`: whether any query of any head gives the key some weight.

    A row that a finite number hides whole is a softmax over all of its keys, which therefore stay.
    """
    seen = mask
    if mask.dtype != ir.DataType.BOOL:
        best = build.ReduceMax(mask, build.ints(rank - 1))
        hidden = build.Less(mask, build.Sub(best, build.constant(HIDING_GAP, np.float32)))
        seen = build.Not(build.Or(hidden, build.IsInf(mask, detect_positive=0)))
    if rank < 4:
        seen = build.Unsqueeze(seen, build.ints(*range(4 - rank)))
    return any_along(build, seen, 1, 2)


def any_along(build: Builder, flags: ir.Value, *axes: int) -> ir.Value:
    numbers = build.Cast(flags, to=ir.DataType.UINT8)
    return build.Cast(build.ReduceMax(numbers, build.ints(*axes), keepdims=0), to=ir.DataType.BOOL)
