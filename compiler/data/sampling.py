"""Chooses which units of a pool to use. The same pool and limits always give the same choice."""

from __future__ import annotations

import numpy as np

from tensorsmith.signature import Array

SEED = 0


def sample(sizes: Array, limit: int) -> Array:
    """Sorted units of at most `limit` rows in all, but at least one unit."""
    return np.sort(_first(_shuffled(sizes, limit), sizes, limit))


def split(sizes: Array, calibration_limit: int, validation_limit: int) -> tuple[Array, Array]:
    """Two sorted sets with no unit in common, the first at most half the rows. It takes two units or more."""
    half = int(sizes.sum()) // 2
    order = _shuffled(sizes, calibration_limit + validation_limit)
    calibration = _first(order[sizes[order] <= half], sizes, min(calibration_limit, half))
    validation = _first(order[~np.isin(order, calibration)], sizes, validation_limit)
    return np.sort(calibration), np.sort(validation)


def _shuffled(sizes: Array, rows: int) -> Array:
    """Enough units for `rows` rows. Single rows can number billions, so no more of them are drawn."""
    count = min(len(sizes), rows) if sizes.max() == 1 else len(sizes)
    return np.random.default_rng(SEED).choice(len(sizes), count, replace=False)


def _first(order: Array, sizes: Array, limit: int) -> Array:
    return order[: max(1, int(np.sum(np.cumsum(sizes[order]) <= limit)))]
