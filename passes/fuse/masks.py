"""Turns what is added to attention's scores, or filled into them, into the mask of `Attention`.

ONNX Runtime's kernel wants the last two axes of a mask in full. It gives zeros for a row whose mask is all
false, minus infinity or the lowest float32. A softmax written out gives NaN for the first two, which exporters
then turn into zeros, but for any finite number it gives the mean of the values.
"""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from tensorsmith.graph.builder import Builder, producer, required
from tensorsmith.passes.fuse.editor import Editor, NearMiss
from tensorsmith.passes.fuse.matching import constant, either_order, is_op, scalar

LOWEST = np.finfo(np.float32).min
NEXT_LOWEST = np.nextafter(LOWEST, np.float32(0))
ABSORBING = -1e30
"""Any score added to a number this low is rounded away, so adding it is the same as filling it in."""
WEAKEST_FILL = -1e4
"""A score this far below the others has a weight of exactly zero."""


@dataclass(frozen=True)
class Mask:
    value: ir.Value
    """What is added, or with `fill` a condition."""
    fill: float | None = None
    keeps: bool = False
    """The condition is true where the score is kept."""


def readings(node: ir.Node) -> list[tuple[ir.Value, Mask]]:
    """The ways to read `node` as scores and a mask."""
    if is_op(node, "Add"):
        return [(scores, Mask(added)) for scores, added in either_order(node)]
    if not is_op(node, "Where"):
        return []
    return [
        (required(node, kept), Mask(required(node, 0), fill, keeps=kept == 1))
        for kept in (1, 2)
        if (fill := scalar(node.inputs[3 - kept])) is not None
    ]


def check(masks: list[Mask]) -> None:
    for fill in (mask.fill for mask in masks if mask.fill is not None):
        if not fill <= WEAKEST_FILL:
            raise NearMiss(f"it fills masked scores with {fill:g}, which does not hide them")
        if fill > ABSORBING and len(masks) > 1:
            raise NearMiss(f"it fills masked scores with {fill:g}, which another mask can outweigh")


def write(editor: Editor, build: Builder, masks: list[Mask], q: ir.Value, k: ir.Value) -> ir.Value | None:
    if not masks:
        return None
    mask = _combined(build, masks)
    queries, keys, dims = (editor.sizes.of(each) or () for each in (q, k, mask))
    if dims[-2:] != (queries[-2], keys[-2]):
        lengths = [_length(editor, build, each) for each in (q, k)]
        mask = build.Expand(mask, build.Concat(*lengths, axis=0))
    # The second axis of a mask is for the heads, which three axes of scores do not have.
    return build.Unsqueeze(mask, build.ints(1)) if len(queries) == len(dims) == 3 else mask


def _combined(build: Builder, masks: list[Mask]) -> ir.Value:
    if len(masks) == 1 and masks[0].fill == -math.inf:
        return masks[0].value if masks[0].keeps else build.Not(masks[0].value)
    total = zero = build.constant(0, np.float32)
    for mask in masks:
        if mask.fill is None:
            total = mask.value if total is zero else build.Add(total, mask.value)
        else:
            fill = build.constant(min(mask.fill, ABSORBING), np.float32)
            total = build.Where(mask.value, *((total, fill) if mask.keeps else (fill, total)))
    if not _may_hold_lowest(total):
        return total
    is_lowest = build.Equal(total, build.constant(LOWEST, np.float32))
    return build.Where(is_lowest, build.constant(NEXT_LOWEST, np.float32), total)


def _may_hold_lowest(mask: ir.Value) -> bool:
    where = producer(mask, "Where")
    arrays = map(constant, where.inputs[1:] if where else [mask])
    return any(array is None or (array == LOWEST).any() for array in arrays)


def _length(editor: Editor, build: Builder, x: ir.Value) -> ir.Value:
    """The size of the axis before the last, read from before the heads are split, since that may be fused."""
    size = (editor.sizes.of(x) or ())[-2]
    while (node := producer(x, "Transpose", "Reshape")) and size in (
        editor.sizes.of(required(node, 0)) or ()
    ):
        x = required(node, 0)
    axis = (editor.sizes.of(x) or ()).index(size)
    return build.Shape(x, start=axis, end=axis + 1)
