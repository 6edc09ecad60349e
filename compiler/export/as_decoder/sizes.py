"""Writes the sizes that a graph computes as plain functions of the number of tokens."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from tensorsmith.compiler.export.as_decoder.flow import downstream, reads
from tensorsmith.compiler.export.as_decoder.probe import SHORT_LENGTHS
from tensorsmith.compiler.export.onnx_axes import SIZED_BY_VALUES
from tensorsmith.graph.builder import Builder, required
from tensorsmith.passes.fuse.matching import is_op
from tensorsmith.signature import Array


@dataclass(frozen=True)
class Size:
    """An integer or a vector of them, which is `base + slope * tokens`."""

    base: Array
    slope: Array

    @classmethod
    def fit(cls, samples: Sequence[Array]) -> Size | None:
        """`samples` are at the `SHORT_LENGTHS`."""
        first, second = samples[:2]
        if first.dtype.kind != "i" or first.ndim > 1 or first.shape != second.shape:
            return None
        slope = (second - first) // (SHORT_LENGTHS[1] - SHORT_LENGTHS[0])
        size = cls(first - slope * SHORT_LENGTHS[0], slope)
        return size if all(map(size.holds, samples, SHORT_LENGTHS)) else None

    def holds(self, array: Array, length: int) -> bool:
        return np.array_equal(array, self.base + self.slope * length)

    def write(self, build: Builder) -> ir.Value:
        if not self.slope.any():
            return build.constant(self.base, self.base.dtype)
        pieces = []
        for base, slope in zip(self.base.flat, self.slope.flat, strict=True):
            piece = build.Shape(build.graph.inputs[0]) if slope else build.ints(base)
            piece = build.Mul(piece, build.ints(slope)) if slope not in (0, 1) else piece
            pieces.append(build.Add(piece, build.ints(base)) if slope and base else piece)
        size = build.Concat(*pieces, axis=0) if self.base.ndim else build.Squeeze(pieces[0], build.ints(0))
        wanted = ir.DataType.from_numpy(self.base.dtype)
        return size if wanted == ir.DataType.INT64 else build.Cast(size, to=wanted)


def find_measurements(graph: ir.Graph) -> list[ir.Value]:
    """The sizes that are read from activations, but for those that the tokens themselves may change."""
    seeds = [value for node in graph if node.op_type in SIZED_BY_VALUES for value in node.outputs]
    # A scatter has the shape of its first input, however many elements it writes.
    ragged = downstream(
        graph, seeds, lambda node: [required(node, 0)] if node.op_type.startswith("Scatter") else reads(node)
    )
    return [
        node.outputs[0]
        for node in graph
        if is_op(node, "Shape", "Size") and node.inputs[0] is not graph.inputs[0]
        if node.outputs[0] not in ragged
    ]
