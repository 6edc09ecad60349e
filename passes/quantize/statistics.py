"""Sums up, batch by batch, what a layer's input was in calibration."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from tensorsmith.signature import Array

SAMPLE_ROWS = 256
LOUDEST_ROW = 3.0
"""A row counts as at most this many times as loud as its batch's median. A decoder's first token can be a
thousand times as loud, and would leave the other tokens no say."""


@dataclass(frozen=True)
class Seen:
    """One batch at a layer, as `[rows, columns]`: with the layers before it narrowed, and in the float model."""

    x: Array
    exact_x: Array | None = None
    residual: Array | None = None
    """What is added to the layer's output."""
    exact_residual: Array | None = None
    shares: Array | None = None
    """What each row's output is multiplied by."""


class InputStatistics:
    def __init__(self, channels: int, *, correlations: bool = False) -> None:
        self.count = 0
        """The rows that were not all zeros."""
        self.peaks: Array = np.zeros(channels, np.float32)
        """Each channel's largest magnitude."""
        self.rows: Array = np.empty((0, channels), np.float32)
        """A random sample."""
        self.energy: Array = np.zeros(channels, np.float32)
        """The diagonal of `x.T @ x`. In this and the other sums, rows are weighted and share an arbitrary unit."""
        self.hessian: Array | None = np.zeros((channels, channels), np.float32) if correlations else None
        """`x.T @ x`."""
        self.drift: Array | None = None
        """`x.T @ (exact_x - x)`."""
        self.residual_drift: Array | None = None
        """`x.T @ (exact_residual - residual)`."""
        self._unit = 0.0
        self._lots: Array = np.empty(0)
        self._random = np.random.default_rng(0)

    def add(self, seen: Seen) -> None:
        norms = _norms(seen.x)
        if not norms.any():
            return
        self.count += int(np.count_nonzero(norms))
        np.maximum(self.peaks, np.maximum(seen.x.max(axis=0), -seen.x.min(axis=0)), out=self.peaks)
        self._sample(seen.x)
        self._unit = self._unit or float(norms.max())
        loudness = _loudness(norms)
        if seen.residual is not None:
            loudness = np.maximum(loudness, loudness_of(seen.residual))
        shares = 1.0 if seen.shares is None else np.abs(seen.shares)
        weights = (shares / self._unit / loudness).astype(np.float32)[:, None]
        x = seen.x * weights
        self.energy += np.einsum("ij,ij->j", x, x)
        if self.hessian is not None:
            self.hessian += x.T @ x
            self.drift = _add_drift(self.drift, x, weights, seen.x, seen.exact_x)
            self.residual_drift = _add_drift(
                self.residual_drift, x, weights, seen.residual, seen.exact_residual
            )

    @property
    def usable(self) -> bool:
        return bool(self.energy.any() and np.isfinite(self.energy).all())

    def _sample(self, x: Array) -> None:
        """Every row draws a lot, and the lowest lots stay."""
        lots = np.concatenate([self._lots, self._random.random(len(x))])
        kept = np.sort(np.argsort(lots)[:SAMPLE_ROWS])
        old = kept < len(self.rows)
        self.rows, self._lots = (
            np.concatenate([self.rows[kept[old]], x[kept[~old] - len(self.rows)]]),
            lots[kept],
        )


def loudness_of(rows: Array) -> Array:
    return _loudness(_norms(rows))


def _norms(rows: Array) -> Array:
    norms: Array = np.sqrt(np.einsum("ij,ij->i", rows, rows, dtype=np.float64))
    return norms


def _loudness(norms: Array) -> Array:
    """By how much each row is too loud, and at least 1."""
    usual = np.median(norms[norms > 0]) if norms.any() else 1.0
    loudness: Array = np.maximum(norms / (LOUDEST_ROW * usual), 1)
    return loudness


def _add_drift(
    total: Array | None, x: Array, weights: Array, found: Array | None, exact: Array | None
) -> Array | None:
    if found is None or exact is None or found.shape != exact.shape:
        return total
    drift = exact - found
    # A row that is off by more than its own size is another row: the two models have sorted or chosen differently.
    drift *= weights * (_norms(drift) <= _norms(exact))[:, None]
    if not drift.any():
        return total
    product: Array = x.T @ drift
    if total is not None:
        product += total
    return product
