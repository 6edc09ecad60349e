"""Estimates a layer's output error in any precision, from one real encoding and a sample of its inputs."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from tensorsmith.graph.tensors import read_rows
from tensorsmith.passes.quantize.blocks import Grid
from tensorsmith.passes.quantize.choices import Choice
from tensorsmith.passes.quantize.decoding import decode_rows, sampled_runs
from tensorsmith.passes.quantize.encoding import Encoded
from tensorsmith.passes.quantize.statistics import InputStatistics, loudness_of
from tensorsmith.signature import Array

STAND_IN_ROWS = 64


def relative_errors(
    matrix: ir.TensorProtocol,
    probe: Choice,
    encoded: Encoded,
    choices: Sequence[Choice],
    seen: InputStatistics | None,
) -> list[float]:
    """The squared error of each of `choices`, over that of the weights of `encoded`, which `probe` made.

    A choice is rounded to the nearest codes, and credited with what the method gained if it has the probe's. Where
    no inputs were `seen`, white noise stands in for them.
    """
    runs = sampled_runs(matrix)
    weights = np.concatenate([read_rows(matrix, *run) for run in runs])
    width = weights.shape[1]
    real = np.concatenate([decode_rows(probe, encoded, width, *run) for run in runs])
    x: Array
    if seen is not None and seen.usable:
        x = seen.rows / loudness_of(seen.rows)[:, None].astype(np.float32)
    else:
        x = np.random.default_rng(0).standard_normal((STAND_IN_ROWS, width), np.float32)
    single = encoded.input_scale is not None and len(encoded.input_scale.shape) == 1
    scale = encoded.input_scale.numpy() if encoded.input_scale is not None and single else np.float32(1)
    scaled_x, scaled_weights = x * scale, weights / scale

    def squared(inputs: Array, rows: Array) -> float:
        return float(np.square(inputs @ rows.T, dtype=np.float64).sum())

    def nearest(choice: Choice) -> float:
        return squared(scaled_x, choice.grid.round(scaled_weights) - scaled_weights)

    if not (unit := squared(x, real - weights)):
        # The probe is exact here, so only an order among the choices can be given.
        return [0.0 if each.format == "fp32" else 1e-4 if each.format == "fp16" else 1.0 for each in choices]
    credit = min(1.0, unit / (nearest(probe) or unit))

    def error(choice: Choice) -> float:
        if choice.format == "fp32" or choice.format == "fp16":
            return squared(x, weights.astype(np.float16) - weights) if choice.format == "fp16" else 0.0
        total = nearest(choice) * (credit if choice.method == probe.method else 1.0)
        if choice.input_precision != "float":
            total += squared(Grid("int8", choice.block_size).round(scaled_x) - scaled_x, scaled_weights)
        return total

    return [error(choice) / unit for choice in choices]
