"""Reads an adapter's values into the layout of a slot: checked, scaled and narrowed, many layers at a time."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from tensorsmith.adapters import padded
from tensorsmith.errors import AdapterError
from tensorsmith.runtime.adapters.float16 import narrow
from tensorsmith.runtime.adapters.tensor_file import Tensor, TensorFile
from tensorsmith.signature import Array

BATCH_ELEMENTS = 1 << 17
"""Enough to spread the cost of NumPy's calls, and few enough to stay in the processor's cache."""


class Placement(NamedTuple):
    down: Tensor
    up: Tensor
    scale: float
    offset: int


def fill(data: Array, file: TensorFile, placements: Sequence[Placement]) -> None:
    """`data` holds zeros."""
    alike: dict[object, list[Placement]] = {}
    for each in placements:
        alike.setdefault((each.down.shape, each.down.dtype, each.up.shape, each.up.dtype), []).append(each)
    for group in alike.values():
        (rank, inputs), (outputs, _) = group[0].down.shape, group[0].up.shape
        count = max(1, BATCH_ELEMENTS // (rank * (inputs + outputs)))
        for start in range(0, len(group), count):
            _fill_batch(data, file, group[start : start + count])


def _fill_batch(data: Array, file: TensorFile, batch: Sequence[Placement]) -> None:
    """Moves a power of two between the halves, so that both lie in the middle of a narrow float's range."""
    downs, ups = [each.down for each in batch], [each.up for each in batch]
    down, up = file.stack(downs), file.stack(ups)
    scales = np.array([each.scale for each in batch])
    with np.errstate(all="ignore"):
        left, right = _peaks(down, downs), _peaks(up, ups) * np.abs(scales)
        shifts = np.exp2((np.frexp(right)[1] - np.frexp(left)[1]) // 2, dtype=np.float64)
        used = (left > 0) & (right > 0)
        held = np.maximum(left * shifts, right / shifts) <= np.finfo(data.dtype).max
        factors = np.where(used, [shifts, scales / shifts], 0)
    for at in np.flatnonzero(used & ~held)[:1].tolist():
        advice = "Compile with `dtype: fp32` under `adapters`, or check" if data.itemsize == 2 else "Check"
        raise AdapterError(
            f"{downs[at].key!r} and {ups[at].key!r} reach {left[at]:.3g} and, once scaled, {right[at]:.3g}, "
            f"which {data.dtype} cannot hold. {advice} whether its training diverged"
        )
    if used.all() and 1e-30 < np.abs(factors).min() <= np.abs(factors).max() < 1e30:
        factors = factors.astype(np.float32)
    skip = 0
    for values, factor in zip((down, up.transpose(0, 2, 1)), factors, strict=True):
        _, rank, width = values.shape
        rows = np.zeros((len(batch), rank, padded(width)), np.float32)
        np.multiply(values, factor[:, None, None], out=rows[:, :, :width])
        for each, block in zip(batch, narrow(rows) if data.itemsize == 2 else rows, strict=True):
            data[each.offset + skip :][: block.size] = block.ravel()
        skip = rows[0].size


def _peaks(values: Array, tensors: Sequence[Tensor]) -> Array:
    flat = values.reshape(len(values), -1)
    peaks: Array = np.maximum(flat.max(1), -flat.min(1), dtype=np.float64)
    if np.isfinite(peaks).all():
        return peaks
    at, *position = np.argwhere(~np.isfinite(values))[0].tolist()
    raise AdapterError(
        f"{tensors[at].key!r} is not finite: it holds {'NaN' if np.isnan(values[at, *position]) else 'infinity'} "
        f"at {position}. Check whether its training diverged"
    )
