"""Moves the range of outlying input channels into the weights, where that lowers a layer's error."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from tensorsmith.graph.tensors import chunks, dims
from tensorsmith.passes.quantize.blocks import Grid
from tensorsmith.signature import Array

STRENGTHS = (0.25, 0.5, 0.75)
"""SmoothQuant's alpha: how much of an input channel's range the weights take over."""
TRIAL_OUTPUTS = 256
QUIETEST_CHANNEL = 0.1
"""No channel counts as quieter than this share of the median, since one that was idle in calibration may wake."""
WORTHWHILE = 0.97
"""A scale is used if it leaves at most this share of the squared error."""


@dataclass(frozen=True)
class InputProfile:
    """What calibration saw at a layer's input."""

    peaks: Array
    """Each channel's largest magnitude."""
    rows: Array
    """A random sample, [rows, channels]."""

    @classmethod
    def merged(cls, profiles: Sequence[InputProfile]) -> InputProfile:
        peaks = np.max([profile.peaks for profile in profiles], axis=0)
        return cls(peaks, np.concatenate([profile.rows for profile in profiles]))


def choose_input_scale(matrix: ir.TensorProtocol, profile: InputProfile, grid: Grid) -> Array | None:
    """The factor for each input channel that gives the least error on the sample, or None if none helps."""
    stride = max(1, dims(matrix)[0] // TRIAL_OUTPUTS)
    weight_peaks, trial = np.zeros_like(profile.peaks), []
    for chunk in chunks(matrix):
        np.maximum(weight_peaks, np.abs(chunk).max(axis=0), out=weight_peaks)
        trial.append(chunk[::stride].copy())
    weights = np.concatenate(trial)
    if not (profile.peaks.any() and weight_peaks.any()):
        return None
    exact = profile.rows @ weights.T
    input_grid = Grid("int8", grid.block_size)

    def error(scale: Array) -> float:
        rounded = input_grid.round(profile.rows * scale) @ grid.round(weights / scale).T
        return float(np.square(rounded - exact, dtype=np.float64).sum())

    inputs, outputs = _relative(profile.peaks), _relative(weight_peaks)
    candidates = [(outputs ** (1 - strength) / inputs**strength).astype(np.float32) for strength in STRENGTHS]
    errors = [error(scale) for scale in candidates]
    best = int(np.argmin(errors))
    return candidates[best] if errors[best] < WORTHWHILE * error(np.ones_like(profile.peaks)) else None


def _relative(peaks: Array) -> Array:
    relative: Array = np.maximum(peaks / np.median(peaks[peaks > 0]), QUIETEST_CHANNEL)
    return relative
