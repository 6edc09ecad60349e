"""How a layer's `[outputs, inputs]` weight matrix is stored. The layout is the same for every CPU.

| Format | Weight                                                                  | Scales                    |
|--------|-------------------------------------------------------------------------|---------------------------|
| fp32   | float32 [outputs, inputs]                                               |                           |
| fp16   | float16 [outputs, inputs]                                               |                           |
| int8   | int8 [outputs, inputs], from -127 to 127                                | [outputs, blocks]         |
| fp8    | uint8 [outputs, inputs]: the bits of E4M3, from -448 to 448             | [outputs, blocks]         |
| int4   | uint8 [outputs, ceil(inputs / 2)]: code + 8, low half of the byte first | [outputs, blocks]         |

A value is its code times its block's scale: there are no offsets. Scales are positive float16 or float32. A
block is `block_size` inputs of one output, and the last block may be short. A matrix with one scale for each
output repeats it for each block, so it is sliced like any other. fp8 is kept as bytes because few operators take
an E4M3 tensor.

Where a layer's input may be quantized too, int8 codes leave headroom. In each aligned run of `HEADROOM_RUN`
codes, the positive ones add up to at most `HEADROOM`, and so do the negative ones' magnitudes. Their products
with unsigned bytes then add up within 16 bits, so CPUs without VNNI get the exact sum and never saturate.
"""

from __future__ import annotations

from typing import Literal

import numpy as np
import onnx_ir as ir

from tensorsmith.dialect.packing import unpack_in_graph
from tensorsmith.graph.builder import Builder

WeightFormat = Literal["fp32", "fp16", "int8", "fp8", "int4"]

Method = Literal["rtn", "search", "smooth", "awq", "gptq"]
"""How a weight is rounded to its format."""
BLOCK_SIZES = (16, 32, 64, 128, 256)
HEADROOM_RUN = 4
HEADROOM = 128
INT4_OFFSET = 8
E4M3 = ir.DataType.FLOAT8E4M3FN
E4M3_LARGEST = 448


def widen_e4m3(build: Builder, bits: ir.Value) -> ir.Value:
    numbers = np.arange(256, dtype=np.uint8).view(E4M3.numpy())
    table = build.once("e4m3", lambda: build.constant(numbers, np.float32))
    return build.Gather(table, build.Cast(bits, to=ir.DataType.INT32))


def decode(
    build: Builder,
    weight: ir.Value,
    scales: ir.Value | None,
    format: WeightFormat,
    inputs: int,
    block_size: int,
) -> ir.Value:
    """Standard operators for the float32 matrix. They read only constants, so a runtime folds them at load."""
    if format == "fp32":
        return weight
    if format == "fp16":
        return build.Cast(weight, to=ir.DataType.FLOAT)
    if format == "int4":
        unsigned = build.Cast(unpack_in_graph(build, weight, 4, inputs), to=ir.DataType.FLOAT)
        codes = build.Sub(unsigned, build.constant(INT4_OFFSET, np.float32))
    elif format == "fp8":
        codes = widen_e4m3(build, weight)
    else:
        codes = build.Cast(weight, to=ir.DataType.FLOAT)
    # Not DequantizeLinear: ONNX Runtime swaps that for a kernel that also rounds the layer's input.
    places = build.Range(*(build.constant(bound, np.int64) for bound in (0, inputs, 1)))
    block_of = build.Div(places, build.ints(block_size))
    return build.Mul(codes, build.Gather(build.Cast(scales, to=ir.DataType.FLOAT), block_of, axis=1))
