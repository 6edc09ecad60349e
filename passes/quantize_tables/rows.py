"""Encodes table rows, choosing each row's range for the least squared error."""

from __future__ import annotations

from typing import Any

import numpy as np

from tensorsmith.dialect.packing import pack
from tensorsmith.dialect.table_formats import CODE_BITS, TableFormat, row_layout
from tensorsmith.signature import Array

STARTS = {8: (1.0,), 4: (1.0, 0.93, 0.86, 0.78), 2: (1.0, 0.8, 0.62, 0.45)}
"""For each code width, the shares of a row's span from which the search sets out. Fewer levels clip more."""
REFINEMENTS = {8: 2, 4: 2, 2: 3}
SEARCH_ELEMENTS = 1 << 16
"""The search passes over its rows many times, so it takes no more than fit in the cache."""


def encode(rows: Array, format: TableFormat) -> Array:
    """float32 [rows, dim] to uint8 [rows, row bytes], for a format that is stored as bytes."""
    count, dim = rows.shape
    layout = row_layout(format, dim)
    encoded = np.empty(count, layout)
    step = max(1, SEARCH_ELEMENTS // dim)
    for start in range(0, count, step):
        part, values = encoded[start : start + step], rows[start : start + step]
        if format == "fp16+int8":
            part["base"] = values
            residual = values - part["base"]
            part["scale"] = np.abs(residual).max(axis=1, keepdims=True) / 127
            part["codes"] = np.clip(np.rint(residual * _reciprocal(part["scale"])), -127, 127)
        else:
            # With rows as columns, every step of the search is a long vector operation.
            columns = np.ascontiguousarray(values.T)
            scale, bias = _search(columns, CODE_BITS[format], layout["scale"].base)
            codes = _nearest((columns - bias) * _reciprocal(scale), CODE_BITS[format])
            part["codes"] = pack(codes.astype(np.uint8).T, CODE_BITS[format])
            part["scale"], part["bias"] = scale[:, None], bias[:, None]
    return encoded.view(np.uint8).reshape(count, layout.itemsize)


def _search(columns: Array, bits: int, stored: np.dtype[Any]) -> tuple[Array, Array]:
    """Alternates between rounding and a least-squares fit of the range to the codes, and keeps the best.

    Ranges are judged as they will be stored, and min to max is among them, so no row does worse than that.
    """
    dim = len(columns)
    low, high, mean = columns.min(axis=0), columns.max(axis=0), columns.mean(axis=0)
    best_scale, best_bias = np.zeros_like(low), np.zeros_like(low)
    best_error = np.full(low.shape, np.inf)
    for share in STARTS[bits]:
        scale, bias = share * (high - low) / (2**bits - 1), low + (1 - share) * (mean - low)
        for _ in range(1 + REFINEMENTS[bits]):
            limit = np.finfo(stored).max
            scale, bias = (np.clip(x, -limit, limit).astype(stored).astype(np.float32) for x in (scale, bias))
            # In steps of the scale, the residuals are small enough for float32 to sum them well.
            unit = np.where(_reciprocal(scale) > 0, scale, np.float32(1))
            steps = (columns - bias) / unit
            codes = _nearest(steps, bits)
            codes *= unit == scale
            steps -= codes
            error = np.einsum("ij,ij->j", steps, steps) * unit.astype(np.float64) ** 2
            better = error < best_error
            for best, tried in ((best_scale, scale), (best_bias, bias), (best_error, error)):
                np.copyto(best, tried, where=better)

            code_mean, step_mean = codes.sum(axis=0) / dim, steps.sum(axis=0) / dim
            variance = np.einsum("ij,ij->j", codes, codes) / dim - code_mean**2
            slope = (np.einsum("ij,ij->j", codes, steps) / dim - code_mean * step_mean) * _reciprocal(
                variance
            )
            scale, bias = scale + unit * slope, bias + unit * (step_mean - slope * code_mean)
    return best_scale, best_bias


def _nearest(steps: Array, bits: int) -> Array:
    codes: Array = np.rint(steps)
    np.clip(codes, 0, 2**bits - 1, out=codes)
    return codes


def _reciprocal(values: Array) -> Array:
    """Zero where the value is too near zero to have one, as for a constant row."""
    return np.divide(1, values, out=np.zeros_like(values), where=values > 1e-37)
