"""Unsigned codes narrower than a byte, packed along the last axis from each byte's lowest bits."""

from __future__ import annotations

import numpy as np
import onnx_ir as ir

from tensorsmith.graph.builder import Builder
from tensorsmith.signature import Array


def pack(codes: Array, bits: int) -> Array:
    """uint8 [rows, n] to uint8 [rows, ceil(n * bits / 8)]. Spare bits are zero."""
    per_byte = 8 // bits
    packed = codes[:, ::per_byte].astype(np.uint8)
    for place in range(1, per_byte):
        column = codes[:, place::per_byte].astype(np.uint8)
        packed[:, : column.shape[1]] |= column << (place * bits)
    return packed


def unpack(packed: Array, bits: int, count: int) -> Array:
    shifts = np.arange(0, 8, bits, dtype=np.uint8)
    codes: Array = (packed[:, :, None] >> shifts) & ((1 << bits) - 1)
    return codes.reshape(len(packed), packed.shape[1] * len(shifts))[:, :count]


def unpack_in_graph(build: Builder, packed: ir.Value, bits: int, count: int) -> ir.Value:
    """`unpack` in standard operators."""
    shifts = np.arange(0, 8, bits)
    shifted = build.BitShift(
        build.Unsqueeze(packed, build.ints(2)), build.constant(shifts, np.uint8), direction="RIGHT"
    )
    codes = build.Flatten(build.BitwiseAnd(shifted, build.constant((1 << bits) - 1, np.uint8)))
    return (
        build.Slice(codes, build.ints(0), build.ints(count), build.ints(1)) if count % len(shifts) else codes
    )
