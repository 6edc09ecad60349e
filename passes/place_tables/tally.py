"""Adds up one table's lookups as a log streams by: all are counted, and bags and gaps are sampled."""

from __future__ import annotations

import numpy as np

from tensorsmith.passes.place_tables.use import NEVER, SEED, Bags, HeldOut, Use
from tensorsmith.signature import Array

MOST_GAPS = 1 << 17
LEAST_WAITING = 1 << 18
"""Ids wait to be merged in bulk, since a merge copies all that is known."""


class Tally:
    def __init__(self, most_bag_ids: int) -> None:
        self._random = np.random.default_rng(SEED)
        self._rows, self._counts, self._later, self._last = (np.zeros(0, np.int64) for _ in range(4))
        self._merged = 0
        self._waiting: list[Array] = []
        self._waiting_ids = 0
        self._held_out = False
        self._gaps = np.zeros((2, 0), np.int64)
        self._gap_share = 1.0
        self._bags: list[Bags] = []
        self._bag_ids, self._most_bag_ids = 0, most_bag_ids
        self._bag_share = 1.0

    def count(self, ids: Array, *, held_out: bool) -> None:
        """Takes int64 ids in the order of the log, whose held-out part comes last."""
        if not len(ids):
            return
        if held_out != self._held_out:
            self._merge()
            self._held_out = held_out
        self._waiting.append(ids)
        self._waiting_ids += len(ids)
        if self._waiting_ids >= max(LEAST_WAITING, len(self._rows) // 4):
            self._merge()

    def collect(self, bags: Bags) -> None:
        self._bags.append(self._thinned(bags, self._bag_share))
        self._bag_ids += len(self._bags[-1].ids)
        while self._bag_ids > self._most_bag_ids:
            self._bag_share *= 0.75
            self._bags = [self._thinned(self._joined(), 0.75)]
            self._bag_ids = len(self._bags[0].ids)

    def finish(self) -> Use:
        self._merge()
        ids, gaps = self._gaps
        held_out = HeldOut(self._counts - self._later, ids, gaps, len(ids))
        return Use(self._rows, self._counts, self._joined(), self._bag_share, held_out)

    def _thinned(self, bags: Bags, share: float) -> Bags:
        return bags if share == 1 else bags.keep((self._random.random(len(bags)) < share)[bags.owners()])

    def _joined(self) -> Bags:
        parts = [Bags(), *self._bags]
        sizes = np.concatenate([[0], *(np.diff(each.bounds) for each in parts)])
        return Bags(np.concatenate([each.ids for each in parts]), np.cumsum(sizes))

    def _merge(self) -> None:
        if not self._waiting:
            return
        ids = np.concatenate(self._waiting)
        times = np.argsort(ids, kind="stable")
        ids = ids[times]
        times += self._merged
        self._merged += len(ids)
        self._waiting, self._waiting_ids = [], 0

        starts = np.flatnonzero(np.diff(ids, prepend=-1))
        counts = np.diff(starts, append=len(ids))
        at = self._make_room(ids[starts])
        if self._held_out:
            gaps = np.diff(times, prepend=0)
            gaps[starts] = np.where(self._counts[at] > 0, times[starts] - self._last[at], NEVER)
            self._sample_gaps(ids, gaps)
            self._later[at] += counts
        self._counts[at] += counts
        self._last[at] = times[starts + counts - 1]

    def _make_room(self, rows: Array) -> Array:
        """The place of each of `rows`, which ascend, once the new ones are among the known."""
        at = np.searchsorted(self._rows, rows)
        new = at == np.searchsorted(self._rows, rows, side="right")
        self._rows = np.insert(self._rows, at[new], rows[new])
        self._counts = np.insert(self._counts, at[new], 0)
        self._later = np.insert(self._later, at[new], 0)
        self._last = np.insert(self._last, at[new], 0)
        places: Array = at + np.cumsum(new) - new
        return places

    def _sample_gaps(self, ids: Array, gaps: Array) -> None:
        drawn = self._random.random(len(ids)) < self._gap_share
        self._gaps = np.concatenate([self._gaps, np.stack([ids[drawn], gaps[drawn]])], axis=1)
        while self._gaps.shape[1] > MOST_GAPS:
            self._gap_share /= 2
            self._gaps = self._gaps[:, self._random.random(self._gaps.shape[1]) < 0.5]
