"""What a model computes from the length of its sequence alone: constants, sizes, and tables by position."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from tensorsmith.compiler.export.as_decoder.probe import SHORT_LENGTHS
from tensorsmith.compiler.export.as_decoder.refusal import Refusal
from tensorsmith.compiler.export.as_decoder.sizes import Size
from tensorsmith.graph.builder import Builder
from tensorsmith.passes.fuse.editor import place
from tensorsmith.signature import Array

ROUNDING = 1e-6
"""A kernel may round the end of a short array otherwise than the middle of a long one."""


@dataclass(frozen=True)
class Table:
    """Has an entry for each position along `axis`, whatever the length. Without an axis, it is a constant."""

    sample: Array
    axis: int | None

    def holds(self, array: Array, length: int) -> bool:
        if self.axis is None:
            return np.array_equal(array, self.sample)
        before, after = self.sample.shape[: self.axis], self.sample.shape[self.axis + 1 :]
        if array.shape != (*before, length, *after):
            return False
        shared = range(min(length, self.sample.shape[self.axis]))
        found, known = (np.take(each, shared, self.axis).astype(np.float64) for each in (array, self.sample))
        return np.allclose(found, known, ROUNDING, ROUNDING)

    def write(self, build: Builder, whole: Array) -> ir.Value:
        """`whole` is the table for the whole context."""
        if self.axis is None:
            return build.constant(whole, whole.dtype)
        positions = build.graph.inputs[1]
        if whole.dtype.kind == "i" and np.array_equal(whole.ravel(), np.arange(whole.shape[self.axis])):
            shape = [-1 if axis == self.axis else 1 for axis in range(whole.ndim)]
            places = build.Reshape(positions, build.ints(*shape))
            return build.Cast(places, to=ir.DataType.from_numpy(whole.dtype))
        # The extra axis keeps the passes from taking this for an embedding table, which they would narrow.
        stored = build.weight("by_position", ir.Tensor(np.ascontiguousarray(whole[None])))
        return build.Squeeze(build.Gather(stored, positions, axis=self.axis + 1), build.ints(0))


def fit_rule(value: ir.Value, samples: Sequence[Array]) -> Size | Table:
    """`samples` are `value` at the `SHORT_LENGTHS`."""
    if size := Size.fit(samples):
        return size
    pairs = zip(samples[0].shape, samples[-1].shape, strict=False)
    axes = [axis for axis, (short, long) in enumerate(pairs) if short != long]
    table = Table(samples[-1], axes[0] if axes else None)
    if all(map(table.holds, samples, SHORT_LENGTHS)):
        return table
    reader = place(value.consumers()[0])
    if len(axes) > 1:
        raise Refusal(f"{reader} mixes tokens with a mask or a matrix, outside any standard `Attention`")
    raise Refusal(
        f"what {reader} does to a token depends on the sequence's length, and not only on its position"
    )
