"""Reads an encoded matrix back as the float32 weights that it stands for, and says how far off they are."""

from __future__ import annotations

import math

import numpy as np
import onnx_ir as ir

from tensorsmith.graph.tensors import dims, read_rows
from tensorsmith.passes.quantize.choices import Choice
from tensorsmith.passes.quantize.encoding import Encoded
from tensorsmith.signature import Array

SAMPLED_RUNS = 4
RUN_ELEMENTS = 1 << 14


def decode_rows(choice: Choice, encoded: Encoded, width: int, start: int, stop: int) -> Array:
    """Rows `start:stop`, with the input scale multiplied back in."""
    stored = read_rows(encoded.weight, start, stop)
    if encoded.scales is None:
        return stored.astype(np.float32)
    rows = choice.grid.restore(stored, read_rows(encoded.scales, start, stop), width)
    if encoded.input_scale is not None:
        # A stack of experts has a row of factors for each of them.
        factors = encoded.input_scale.numpy().reshape(-1, width)
        rows *= factors[np.arange(start, stop) * len(factors) // dims(encoded.weight)[0]]
    return rows


def sampled_runs(matrix: ir.TensorProtocol) -> list[tuple[int, int]]:
    """A few runs of rows, spread over `matrix`, or all of a small one. Runs are quicker to read than single rows."""
    height, width = dims(matrix)
    length = -(-RUN_ELEMENTS // width)
    if height <= SAMPLED_RUNS * length:
        return [(0, height)]
    starts = np.linspace(0, height - length, SAMPLED_RUNS, dtype=int).tolist()
    return [(start, start + length) for start in starts]


def weight_error(matrix: ir.TensorProtocol, choice: Choice, encoded: Encoded) -> float:
    """The RMS of the decoded weights' difference from `matrix`, over the RMS of `matrix`, on a sample of rows."""
    missed = whole = 0.0
    for run in sampled_runs(matrix):
        source = read_rows(matrix, *run).astype(np.float64)
        missed += float(np.square(decode_rows(choice, encoded, source.shape[1], *run) - source).sum())
        whole += float(np.square(source).sum())
    return math.sqrt(missed / whole) if whole else 0.0
