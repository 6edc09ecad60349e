"""Decides which rows of which tables each place holds. It sees sizes and loads, and no graph."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from tensorsmith.passes.place_tables.use import Use
from tensorsmith.passes.split.sizes import Filling
from tensorsmith.signature import Array

EVEN = 1.1
"""Places are even enough when none has more than this many times the mean."""
WORTHWHILE = 1.05
"""Where use cannot be evened out, more tables are cut only to gain more than this."""
DRIFT = 0.04
"""How far a slice's edge may move, as a share of an even slice, to even out use."""


@dataclass(frozen=True)
class Table:
    rows: int
    row_bytes: int
    load: float
    """What looking it up costs, in any unit that all tables share."""
    use: Use | None = None
    """Where it is known, and some row was read."""
    filling: Filling | None = None
    """Where rows differ in size. `row_bytes` then counts for nothing."""

    @property
    def sizes(self) -> Filling:
        return self.filling or Filling(np.array([0, self.rows]), np.array([0, self.rows * self.row_bytes]))


@dataclass(frozen=True)
class Placement:
    held: tuple[tuple[range, ...], ...]
    """For each table, each place's rows."""
    size_shares: tuple[float, ...]
    load_shares: tuple[float, ...]


class Piece(NamedTuple):
    rows: range
    size: float
    load: float
    """Both are shares of all tables'."""


def place(tables: Sequence[Table], places: int) -> Placement:
    """Cuts as few tables by rows as even places need, the largest or busiest first. Memory comes before use."""
    size = sum(int(table.sizes.bytes[-1]) for table in tables)
    load = sum(table.load for table in tables) or 1.0
    whole = [Piece(range(each.rows), int(each.sizes.bytes[-1]) / size, each.load / load) for each in tables]
    order = sorted(range(len(tables)), key=lambda n: -max(whole[n].size, whole[n].load))
    pieces = [[each] for each in whole]

    def unevenness(shares: tuple[float, ...]) -> float:
        return max(EVEN, max(shares) * places)

    tried = [_deal(pieces, order, places)]
    for number in order:
        if unevenness(tried[-1].size_shares) == unevenness(tried[-1].load_shares) == EVEN:
            break
        pieces[number] = _slices(tables[number], whole[number], places)
        tried.append(_deal(pieces, order, places))
    smallest = min(unevenness(each.size_shares) for each in tried)
    fitting = [each for each in tried if unevenness(each.size_shares) == smallest]
    lightest = min(unevenness(each.load_shares) for each in fitting)
    return next(each for each in fitting if unevenness(each.load_shares) <= lightest * WORTHWHILE)


def _slices(table: Table, whole: Piece, places: int) -> list[Piece]:
    rows, filled = table.sizes.rows, table.sizes.bytes / table.sizes.bytes[-1]

    def edges_at(drift: float) -> Array:
        found: Array = np.interp((np.arange(places + 1) + drift) / places, filled, rows)
        return (found + 1e-6).astype(np.int64)

    even = edges_at(0)
    if table.use is None:
        edges, loads = even, np.diff(even) / table.rows
    else:
        before = np.concatenate([[0], np.cumsum(table.use.counts)]) / table.use.lookups
        after = np.concatenate([[0], table.use.rows + 1])
        edges = after[np.searchsorted(before, np.arange(places + 1) / places)].clip(
            edges_at(-DRIFT), edges_at(DRIFT)
        )
        edges[[0, -1]] = 0, table.rows
        loads = np.diff(before[np.searchsorted(table.use.rows, edges)])
    sizes = np.diff(np.interp(edges, rows, filled))
    return [
        Piece(range(*ends), whole.size * size, whole.load * load)
        for ends, size, load in zip(pairwise(edges.tolist()), sizes.tolist(), loads.tolist(), strict=True)
    ]


def _deal(pieces: Sequence[Sequence[Piece]], order: Sequence[int], places: int) -> Placement:
    """Each piece, the busiest first, goes to the place that it leaves least full and that has none of its table."""
    sizes, loads = [0.0] * places, [0.0] * places
    held = [[range(0)] * places for _ in pieces]
    for table in order:
        free = list(range(places))
        for piece in sorted(pieces[table], key=lambda each: (-each.load, -each.size)):
            _, chosen = min((sizes[n] * piece.size + loads[n] * piece.load, n) for n in free)
            free.remove(chosen)
            held[table][chosen] = piece.rows
            sizes[chosen] += piece.size
            loads[chosen] += piece.load
    return Placement(tuple(map(tuple, held)), tuple(sizes), tuple(loads))
