"""Hit rate against memory, for one table and for all of them, so that a user can choose a budget."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

import numpy as np

from tensorsmith.passes.place_tables.budget import Budget, resident
from tensorsmith.passes.place_tables.placement import Point
from tensorsmith.passes.place_tables.table import Option

POINTS = 24


def hit_rate(budgets: Sequence[Budget], chosen: Sequence[Sequence[Option]]) -> float | None:
    """Over the tables of every process, but those of which the log's later part shows nothing."""
    known = [
        (table.use.lookups, option.hit_rate)
        for budget, options in zip(budgets, chosen, strict=True)
        for table, option in zip(budget.tables, options, strict=True)
        if table.model.known
    ]
    total = sum(count for count, _ in known)
    return round(sum(count * rate for count, rate in known) / total, 4) if known else None


def overall_curve(budgets: Sequence[Budget], minimum: int, asked: int | None) -> list[Point]:
    most = max(resident([table.whole()[0] for table in budget.tables]) for budget in budgets)
    sizes = {minimum, most, *np.geomspace(minimum, most, POINTS)[1:-1].round().astype(np.int64).tolist()}
    points = []
    for size in sorted(sizes | ({asked} if asked and asked < most else set())):
        if (rate := hit_rate(budgets, [budget.divide(size) for budget in budgets])) is None:
            return []
        points.append(Point(size, rate))
    return points


def table_curve(options: Sequence[Option]) -> list[Point]:
    rising = list(_rising(Point(each.bytes, round(each.hit_rate, 4)) for each in options))
    shown = np.unique(np.linspace(0, len(rising) - 1, POINTS).round().astype(np.int64))
    return [rising[index] for index in shown]


def _rising(points: Iterable[Point]) -> Iterable[Point]:
    best = -1.0
    for point in points:
        if point.hit_rate >= best:
            best = point.hit_rate
            yield point
