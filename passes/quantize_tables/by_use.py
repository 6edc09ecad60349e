"""Decides each row's format, for the least expected error that a size allows. All tables share one price for a byte."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise

import numpy as np

from tensorsmith.artifact.table_file import Geometry
from tensorsmith.dialect.table_formats import ROW_FORMATS, TableFormat, row_bytes
from tensorsmith.passes.place_tables.use import Use
from tensorsmith.signature import Array

ERRORS: dict[TableFormat, float] = {"int2": 9e-2, "int4": 6e-3, "int8": 2e-5, "fp16": 5e-8}
"""The squared error that a format leaves, as a share of a row's variance."""
MOST_UNSEEN_COUNT = 0.5
"""What a row that the log never saw may count as."""
PRICES = (1e-30, 1e30)
BISECTIONS = 48


@dataclass(frozen=True)
class Share:
    format: TableFormat
    rows: int
    lookups: int


@dataclass(frozen=True)
class Breakdown:
    """A table's plan, as the log and the report show it."""

    name: str
    formats: tuple[Share, ...]
    """From the widest."""
    unseen: int
    """Rows that the log never read. They have the last of `formats`."""
    stored_bytes: int
    """The most that its file can take, however it is placed."""


@dataclass(frozen=True, eq=False)
class Mix:
    floor: TableFormat
    """The format of every row but `ids`."""
    ids: Array
    """Ascending."""
    tags: Array
    breakdown: Breakdown


class Demand:
    """What one table would gain from each further byte."""

    def __init__(self, name: str, rows: int, dim: int, use: Use, spreads: Array, weight: float) -> None:
        """`spreads` has the variance of each of `use.rows`. `weight` is how much of a row's squared error reaches
        the model in one lookup. Errors count relative to the table's own values, so its scale does not matter.
        """
        self.name, self.rows, self.dim, self.use = name, rows, dim, use
        self.unseen = rows - len(use.rows)
        self.ladder = _ladder(dim)
        self._gains = np.array(
            [
                dim * (ERRORS[low] - ERRORS[high]) / (row_bytes(high, dim) - row_bytes(low, dim))
                for low, high in pairwise(self.ladder)
            ]
        )
        self._harm = use.counts * spreads
        if total := self._harm.sum():
            self._harm *= weight * use.lookups / total
        self._sorted = np.sort(self._harm)
        # Good and Turing: unseen rows together are read about as often as the rows that were seen once.
        once = np.count_nonzero(use.counts == 1) + 1
        self._unseen_harm = weight * min(MOST_UNSEEN_COUNT, once / max(1, self.unseen))

    def floor(self, price: float) -> int:
        """The place in `ladder` of the rows that were never seen. No row is narrower."""
        return int(np.count_nonzero(self._unseen_harm > price / self._gains)) if self.unseen else 0

    def stored_bytes(self, price: float, floor: int) -> int:
        """`place_tables` runs later, so this is the largest of what it may choose."""
        above = len(self._sorted) - np.searchsorted(self._sorted, price / self._gains, side="right")
        above[:floor] = len(self._sorted)
        seen = dict(zip(self.ladder, (-np.diff([len(self._sorted), *above, 0])).tolist(), strict=True))
        rows = seen | {self.ladder[floor]: seen[self.ladder[floor]] + self.unseen}
        pinned = Geometry(self.dim, rows, seen, interleaved=True)
        return max(pinned.stored_bytes, replace(pinned, pinned={}).stored_bytes)

    def mix(self, price: float, floor: int) -> Mix:
        levels = np.maximum(floor, np.searchsorted(price / self._gains, self._harm)).astype(np.uint8)
        rows = np.bincount(levels, minlength=len(self.ladder))
        rows[floor] += self.unseen
        lookups = np.bincount(levels, self.use.counts, len(self.ladder))
        used = np.flatnonzero(rows).tolist() or [floor]
        shares = tuple(Share(self.ladder[at], int(rows[at]), int(lookups[at])) for at in reversed(used))
        tags = np.array([ROW_FORMATS.index(format) for format in self.ladder], np.uint8)
        wider = levels > used[0]
        breakdown = Breakdown(self.name, shares, self.unseen, self.stored_bytes(price, floor))
        return Mix(self.ladder[used[0]], self.use.rows[wider], tags[levels[wider]], breakdown)


def least_bytes(demands: Sequence[Demand]) -> int:
    return sum(each.stored_bytes(np.inf, 0) for each in demands)


def choose_mixes(demands: Sequence[Demand], budget: float) -> list[Mix]:
    """`budget` is for all their files together, and at least `least_bytes`."""
    price = _lowest(
        lambda price: sum(each.stored_bytes(price, each.floor(price)) for each in demands) <= budget
    )
    floors = [(each, each.floor(price)) for each in demands]
    # A table's unseen rows widen all at once. What was too little for that goes to rows that were seen.
    price = _lowest(lambda price: sum(each.stored_bytes(price, floor) for each, floor in floors) <= budget)
    return [each.mix(price, floor) for each, floor in floors]


def _lowest(fits: Callable[[float], bool]) -> float:
    low, high = PRICES
    for _ in range(BISECTIONS):
        middle = (low * high) ** 0.5
        low, high = (low, middle) if fits(middle) else (middle, high)
    return high


def _ladder(dim: int) -> list[TableFormat]:
    """From the narrowest. Scales make some formats of a short row no smaller than a truer one."""
    ladder: list[TableFormat] = []
    for format in reversed(ERRORS):
        if not ladder or row_bytes(format, dim) < row_bytes(ladder[0], dim):
            ladder.insert(0, format)
    return ladder
