"""Whether a weight's values fit a narrower precision at all."""

from __future__ import annotations

import math

import numpy as np
import onnx_ir as ir

from tensorsmith.graph.tensors import chunks

FP16_LARGEST = float(np.finfo(np.float16).max)
FP16_SMALLEST_NORMAL = float(np.finfo(np.float16).smallest_normal)
INTEGER_LARGEST = 1e30
"""Beyond this, the sums and differences that choose a scale could overflow float32."""


def peak(tensor: ir.TensorProtocol) -> float:
    """The largest magnitude, or NaN if there is one."""
    return float(np.max([np.abs(chunk).max(initial=0) for chunk in chunks(tensor)], initial=0))


def why_not_finite(largest: float) -> str | None:
    if not math.isfinite(largest):
        return "its weights hold NaN or infinity"
    return f"its weights reach {largest:.3g}, too large to scale" if largest > INTEGER_LARGEST else None


def why_not_fp16(largest: float) -> str | None:
    if largest > FP16_LARGEST:
        return f"its weights reach {largest:.3g}, and fp16 overflows at {FP16_LARGEST:.0f}"
    if 0 < largest < FP16_SMALLEST_NORMAL:
        return f"its weights are at most {largest:.3g}, and fp16 loses precision below {FP16_SMALLEST_NORMAL:.1e}"
    return None
