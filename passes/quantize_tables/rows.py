"""Encodes table rows, choosing each row's range for the least squared error."""

from __future__ import annotations

from typing import Any

import numpy as np

from tensorsmith.dialect.packing import pack
from tensorsmith.dialect.table_formats import CODE_BITS, TableFormat, row_layout
from tensorsmith.signature import Array

STARTS = {8: (1.0,), 4: (1.0, 0.92, 0.83), 2: (1.0, 0.62)}
"""For each code width, the shares of a row's span from which the search sets out. Fewer levels clip more."""
REFINEMENTS = {8: 2, 4: 2, 2: 3}
"""Of the best start alone. Refining every start takes twice as long, for 2% less squared error."""
SEARCH_ELEMENTS = 1 << 17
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
    dim, limit = len(columns), np.finfo(stored).max
    low, high, mean = columns.min(axis=0), columns.max(axis=0), columns.mean(axis=0)
    best, fitted = np.zeros((2, 2, len(low)), np.float32)
    least = np.full(low.shape, np.inf)
    steps, codes = np.empty_like(columns), np.empty_like(columns)

    def attempt(tried: Array) -> None:
        """`tried` is scales above biases."""
        scale, bias = tried = np.clip(tried, -limit, limit).astype(stored).astype(np.float32)
        # In steps of the scale, the residuals are small enough for float32 to sum them well.
        flat = _reciprocal(scale) == 0
        unit = np.where(flat, np.float32(1), scale)
        np.multiply(np.subtract(columns, bias, out=steps), 1 / unit, out=steps)
        _nearest(steps, bits, codes)[:, flat] = 0
        np.subtract(steps, codes, out=steps)
        error = np.einsum("ij,ij->j", steps, steps) * unit.astype(np.float64) ** 2

        code_mean, step_mean = codes.sum(axis=0) / dim, steps.sum(axis=0) / dim
        variance = np.einsum("ij,ij->j", codes, codes) / dim - code_mean**2
        slope = (np.einsum("ij,ij->j", codes, steps) / dim - code_mean * step_mean) * _reciprocal(variance)
        fit = tried + unit * np.stack([slope, step_mean - slope * code_mean])
        better = error < least
        for kept, found in ((best, tried), (fitted, fit), (least, error)):
            np.copyto(kept, found, where=better)

    for share in STARTS[bits]:
        attempt(np.stack([share * (high - low) / (2**bits - 1), low + (1 - share) * (mean - low)]))
    for _ in range(REFINEMENTS[bits]):
        attempt(fitted)
    return best[0], best[1]


def _nearest(steps: Array, bits: int, out: Array | None = None) -> Array:
    codes: Array = np.rint(steps, out=out)
    np.clip(codes, 0, 2**bits - 1, out=codes)
    return codes


def _reciprocal(values: Array) -> Array:
    """Zero where the value is too near zero to have one, as for a constant row."""
    return np.divide(1, values, out=np.zeros_like(values), where=values > 1e-37)
