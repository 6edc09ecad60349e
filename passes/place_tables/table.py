"""One table that can be placed, and what each way of holding it costs and gains."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from tensorsmith.artifact.table_file import LEAST_CACHED, Geometry, interleaves
from tensorsmith.artifact.table_file.census import count_mixed
from tensorsmith.dialect.embedding_bag import Lookup
from tensorsmith.dialect.table_formats import ROW_FORMATS, TableFormat, row_bytes
from tensorsmith.dialect.table_layout import Layout
from tensorsmith.dialect.table_order import tags_in_runs
from tensorsmith.graph.builder import tensor_of
from tensorsmith.passes.place_tables.hits import HitModel
from tensorsmith.passes.place_tables.use import Use
from tensorsmith.signature import Array

GROWTH = 1.25
"""From one number of rows in memory to the next that is tried."""
PINNED_SHARES = (0.875, 0.75, 0.5, 0.25)
"""Of the rows in memory. The cache always gets some, since traffic drifts away from any log."""
MAP_SHARE = 0.25
"""The most that ordering the rows in the file may cost, against the bytes of the rows in memory."""
CACHED_COST = 0.03
"""Of a hit in the cache, against a miss. A pinned row costs nothing, and processes share it."""
UNORDERED_COST = 1e-6
"""Of a lookup in a resident table that has no room for its map."""


@dataclass(frozen=True)
class Holding:
    """How many of a table's hottest rows are ordered and pinned, and how many others are cached."""

    ordered: int
    pinned: int | None
    cached: int
    share: float = 0.0
    """The one of `PINNED_SHARES` that it was made with."""


@dataclass(frozen=True)
class Option:
    holding: Holding
    bytes: int
    hit_rate: float
    """On the held-out part of the log."""
    cost: float
    """The misses to expect, on a scale that all tables share."""


class Table:
    def __init__(self, lookup: Lookup, use: Use | None, load: float) -> None:
        """`use` and `load` are of the rows that the lookup's own tensor holds."""
        self.lookup, self.rows, self.load = lookup, lookup.held_rows, max(load, 1e-3)
        self.use = use or Use.from_counts(np.zeros(0, np.int64))
        self.interleaved = False
        self.hottest = self.use.hottest()
        self.model = HitModel(self.use)
        self.formats: dict[TableFormat, int] = {lookup.format: self.rows}
        self.ranks: dict[TableFormat, Array] = {lookup.format: np.arange(len(self.hottest))}
        """For each format, the places of its rows in `hottest`."""
        if lookup.format == "by_use":
            tags = tags_in_runs(tensor_of(lookup.table))
            geometry, seen = count_mixed(tags, Layout(self.hottest), lookup.dim)
            self.formats = {format: count for format, count in geometry.rows.items() if count}
            self.ranks = {
                format: np.flatnonzero(seen == ROW_FORMATS.index(format)) for format in self.formats
            }

    @property
    def wide_formats(self) -> list[TableFormat]:
        return [format for format in self.formats if interleaves(format, self.lookup.dim)]

    def among_hottest(self, count: int) -> dict[TableFormat, int]:
        return {format: int(np.searchsorted(ranks, count)) for format, ranks in self.ranks.items()}

    def geometry(self, holding: Holding) -> Geometry:
        pinned = None if holding.pinned is None else self.among_hottest(holding.pinned)
        ordered = self.among_hottest(holding.ordered)
        return Geometry(self.lookup.dim, self.formats, ordered, pinned, holding.cached, self.interleaved)

    def whole(self) -> list[Option]:
        """The ways to hold all of it, the cheaper first."""
        return [self.option(Holding(ordered, None, 0)) for ordered in (0, len(self.hottest))]

    def least(self) -> Option:
        return min(self.whole()[0], self.option(Holding(0, 0, LEAST_CACHED)), key=lambda each: each.bytes)

    def options(self) -> list[Option]:
        """By rising size and falling cost, from `least` to all of it."""
        steps = int(math.log(max(1, self.rows / LEAST_CACHED), GROWTH)) + 1
        sizes = [int(LEAST_CACHED * GROWTH**step) for step in range(steps)]
        holdings = {
            (each.ordered, each.pinned, each.cached): each
            for each in (self.holding(size, share) for size in sizes for share in reversed(PINNED_SHARES))
        }
        tried = [self.least(), *self.whole(), *map(self.option, holdings.values())]
        kept: list[Option] = []
        for option in sorted(tried, key=lambda each: (each.bytes, each.cost, -each.holding.ordered)):
            if not kept or option.cost < kept[-1].cost:
                kept.append(option)
        return kept

    def holding(self, size: int, share: float) -> Holding:
        """With about `size` rows in memory. A map that would take more than they do is left out."""
        room, seen = size * self._row_bytes, len(self.hottest)
        if room < self._bitmap_bytes:
            return Holding(0, 0, max(size, LEAST_CACHED), share)
        pinned = min(seen, int(share * size))
        ordered = min(seen, pinned + int(8 * MAP_SHARE * room / max(1, seen.bit_length())))
        return Holding(ordered, pinned, max(size - pinned, LEAST_CACHED), share)

    def option(self, holding: Holding) -> Option:
        size, seen = self.geometry(holding).resident_bytes, len(self.hottest)
        if holding.pinned is None:
            return Option(holding, size, 1.0, self.load * UNORDERED_COST * (holding.ordered < seen))
        pinned, cached = self.model.hits(holding.pinned, holding.cached)
        # No log shows what room beyond its own rows is worth. Rows that it never saw are taken to follow Zipf's law.
        beyond = math.log((1 + max(seen, holding.pinned + holding.cached)) / (1 + seen))
        uncovered = max(0.01, 1 - beyond / math.log((2 + self.rows) / (1 + seen)))
        novel = self.model.novel
        misses = 1 - pinned - cached - novel + max(novel, 1 / (1 + self.use.lookups)) * uncovered
        return Option(holding, size, pinned + cached, self.load * (misses + CACHED_COST * cached))

    def grown(self, option: Option, limit: int) -> Option:
        """A tiered `option` with as many more rows in memory as `limit` bytes hold."""
        start = option.holding
        held = (start.pinned or 0) + start.cached

        def largest(make: Callable[[int], Holding], best: Holding) -> Holding:
            low, high = 0, self.rows - (best.pinned or 0) - best.cached
            while low < high:
                middle = (low + high + 1) // 2
                if self.geometry(tried := make(middle)).resident_bytes <= limit:
                    low, best = middle, tried
                else:
                    high = middle - 1
            return best

        scaled = largest(lambda more: self.holding(held + more, start.share or PINNED_SHARES[1]), start)
        return self.option(largest(lambda more: replace(scaled, cached=scaled.cached + more), scaled))

    @cached_property
    def _row_bytes(self) -> float:
        total = sum(count * row_bytes(format, self.lookup.dim) for format, count in self.formats.items())
        return total / self.rows

    @cached_property
    def _bitmap_bytes(self) -> int:
        """What it costs to order a first row."""
        plain, ordered = (self.geometry(Holding(count, 0, 0)).resident_bytes for count in (0, 1))
        return ordered - plain
