"""What a log says about one table. Its size follows the rows that were seen, never the table's length."""

from __future__ import annotations

from dataclasses import dataclass, field

import numpy as np

from tensorsmith.signature import Array

SEED = 0
NEVER = np.iinfo(np.int64).max
"""The gap before a row's first lookup."""


def _nothing() -> Array:
    return np.zeros(0, np.int64)


@dataclass(frozen=True, eq=False)
class Bags:
    """Sets of two rows or more that one sample read together. Bag `n` is `ids[bounds[n]:bounds[n + 1]]`."""

    ids: Array = field(default_factory=_nothing)
    bounds: Array = field(default_factory=lambda: np.zeros(1, np.int64))

    def __len__(self) -> int:
        return len(self.bounds) - 1

    @classmethod
    def of(cls, ids: Array, owners: Array) -> Bags:
        """`owners` numbers each id's bag, and never decreases."""
        sizes = np.bincount(owners)
        return cls(ids[sizes[owners] > 1], np.concatenate([[0], np.cumsum(sizes[sizes > 1])]))

    def owners(self) -> Array:
        return np.repeat(np.arange(len(self), dtype=np.int32), np.diff(self.bounds))

    def keep(self, wanted: Array) -> Bags:
        """With only the ids that `wanted` marks."""
        return Bags.of(self.ids[wanted], self.owners()[wanted])


@dataclass(frozen=True, eq=False)
class HeldOut:
    """The log's later part, on which what was learned from the earlier part is measured."""

    earlier: Array = field(default_factory=_nothing)
    """For each of `Use.rows`, its lookups before this part began."""
    ids: Array = field(default_factory=_nothing)
    """A random sample of this part's lookups."""
    gaps: Array = field(default_factory=_nothing)
    """For each of those, how many lookups ago the whole table last gave that row, or `NEVER`."""
    drawn: int = 0
    """The sample's size in the whole table. A slice keeps only a part of it."""


@dataclass(frozen=True, eq=False)
class Use:
    rows: Array
    """The rows that were read, ascending. Padding that pooling leaves out is not read."""
    counts: Array
    """How often each of them was."""
    bags: Bags = field(default_factory=Bags)
    bag_share: float = 1.0
    """The share of the log's samples from which `bags` come."""
    held_out: HeldOut = field(default_factory=HeldOut)

    @classmethod
    def from_counts(cls, counts: Array) -> Use:
        """From a count for every row of a table."""
        rows = np.flatnonzero(counts)
        return cls(rows, counts[rows])

    @property
    def lookups(self) -> int:
        return int(self.counts.sum())

    def hottest(self) -> Array:
        """`rows`, the most used first, and by id among equals."""
        return self.rows[np.argsort(-self.counts, kind="stable")]

    def within(self, first: int, count: int) -> Use:
        """The use of the slice of `count` rows from `first` on, which counts its rows from 0."""
        start, stop = np.searchsorted(self.rows, [first, first + count])
        if first == 0 and stop == len(self.rows):
            return self

        def inside(ids: Array) -> Array:
            return (ids >= first) & (ids < first + count)

        bags, later = self.bags.keep(inside(self.bags.ids)), self.held_out
        own = inside(later.ids)
        return Use(
            self.rows[start:stop] - first,
            self.counts[start:stop],
            Bags(bags.ids - first, bags.bounds),
            self.bag_share,
            HeldOut(later.earlier[start:stop], later.ids[own] - first, later.gaps[own], later.drawn),
        )
