"""Divides one process's memory among its tables, each next byte going where it saves the most misses."""

from __future__ import annotations

import heapq
from collections.abc import Sequence

import numpy as np

from tensorsmith.artifact.table_file import PROCESS_BYTES
from tensorsmith.passes.place_tables.table import Option, Table


def resident(chosen: Sequence[Option]) -> int:
    """All that tables so held add to their process."""
    tiered = any(each.holding.pinned is not None for each in chosen)
    return sum(each.bytes for each in chosen) + PROCESS_BYTES * tiered


def minimum(tables: Sequence[Table]) -> int:
    return min(resident([each.least() for each in tables]), resident([each.whole()[0] for each in tables]))


class Budget:
    def __init__(self, tables: Sequence[Table]) -> None:
        self.tables = tables
        self.options = [table.options() for table in tables]

    def divide(self, memory: int | None) -> list[Option]:
        """`memory` is at least the tables' `minimum`."""
        whole = [table.whole() for table in self.tables]
        if memory is None:
            return [each[-1] for each in whole]
        if resident([each[0] for each in whole]) <= memory:
            return _climb(whole, memory)
        chosen = _climb(self.options, memory - PROCESS_BYTES)
        # What the steps between options leave over goes to the table that misses most.
        tiered = [number for number, each in enumerate(chosen) if each.holding.pinned is not None]
        neediest = max(tiered, key=lambda number: chosen[number].cost)
        limit = chosen[neediest].bytes + memory - resident(chosen)
        chosen[neediest] = self.tables[neediest].grown(chosen[neediest], limit)
        return chosen


def _climb(options: Sequence[Sequence[Option]], memory: int) -> list[Option]:
    """One of each table's options. All start at their first, and the steepest step that fits is taken next."""
    sizes = [np.array([each.bytes for each in own]) for own in options]
    costs = [np.array([each.cost for each in own]) for own in options]
    at = [0] * len(options)
    left = memory - sum(int(each[0]) for each in sizes)
    steps: list[tuple[float, int, int]] = []

    def offer(table: int) -> None:
        extra, gain = sizes[table] - sizes[table][at[table]], costs[table][at[table]] - costs[table]
        slopes = np.where(extra <= left, gain / np.maximum(extra, 1), 0)
        if slopes.max() > 0:
            heapq.heappush(steps, (-slopes.max(), table, int(slopes.argmax())))

    for table in range(len(options)):
        offer(table)
    while steps:
        _, table, to = heapq.heappop(steps)
        if (extra := int(sizes[table][to] - sizes[table][at[table]])) <= left:
            at[table], left = to, left - extra
        offer(table)
    return [own[index] for own, index in zip(options, at, strict=True)]
