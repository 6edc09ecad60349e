"""Estimates a hit rate: rows are pinned by the log's earlier part, and its later part is looked up.

The cache is taken for plain LRU. How many other rows pass through it between two lookups of one row follows from
the gaps of all lookups, so that no size needs a simulation of its own.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from tensorsmith.passes.place_tables.use import NEVER, Use


class Hits(NamedTuple):
    """Shares of the held-out lookups."""

    pinned: float
    cached: float


class HitModel:
    def __init__(self, use: Use) -> None:
        later = use.held_out
        self.known = len(later.ids) > 0
        self._sampled, self._drawn = max(1, len(later.ids)), max(1, later.drawn)
        ranks = np.empty(len(later.earlier), np.int64)
        ranks[np.argsort(-later.earlier, kind="stable")] = np.arange(len(ranks))
        ranks[later.earlier == 0] = NEVER
        repeats = np.argsort(later.gaps, kind="stable")[: np.count_nonzero(later.gaps != NEVER)]
        self._ranks = ranks[np.searchsorted(use.rows, later.ids[repeats])]
        self._gaps = later.gaps[repeats].astype(np.float64)
        self.novel = 1 - len(repeats) / self._sampled
        """The share of lookups that are a row's first in the whole log, and so miss any cache."""

    def hits(self, pinned: int, cached: int) -> Hits:
        gaps = self._gaps[self._ranks >= pinned]
        longer = self.novel * self._sampled + np.arange(len(gaps) - 1, -1, -1)
        passed = (np.cumsum(gaps) + longer * gaps) / self._drawn
        in_cache = int(np.searchsorted(passed, cached, side="right"))
        return Hits((len(self._gaps) - len(gaps)) / self._sampled, in_cache / self._sampled)
