"""Chooses one option for each unit: a multiple-choice knapsack over bytes, time and error, which all add up."""

from __future__ import annotations

import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass

import numpy as np

from tensorsmith.compiler.auto.units import Plan
from tensorsmith.compiler.recipe import Goal
from tensorsmith.signature import Array

STEPS = 1 << 14
"""The limit is cut into this many steps, and each option's need is rounded up to one."""
PRICE_OF_SIZE = 0.1
"""For `fastest`, a byte for each weight costs this share of the time. It settles what timing noise would."""
CROWDING = 1.0
"""A table's byte for each weight also costs this share of its lookups' time. They were timed with the caches to
themselves, which a larger table keeps less of."""
BLENDS = (0.0, *(2 ** (half / 2) for half in range(-10, 21)))
"""How much a second limit's quantity counts beside the goal's. The least that keeps the limit is taken."""

Column = Sequence[Array]
"""For each unit, a number for each option. A unit's first option is its widest."""


def total(column: Column, plan: Plan) -> float:
    return float(sum(values[number] for values, number in zip(column, plan, strict=True)))


def least(column: Column) -> Plan:
    return tuple(int(np.argmin(values)) for values in column)


def knapsack(objective: Column, need: Column, limit: float) -> Plan | None:
    """The plan of the least `objective` whose `need` is within `limit`, or None if there is none."""
    if total(need, unbounded := least(objective)) <= limit:
        return unbounded
    if (room := limit - total(need, least(need))) < 0:
        return None
    steps = [
        np.ceil(np.minimum((each - each.min()) / max(room, 1e-300), 2) * STEPS).astype(np.int64)
        for each in need
    ]
    best, taken = np.zeros(STEPS + 1), []
    for values, counts in zip(objective, steps, strict=True):
        reached = np.full((len(values), STEPS + 1), np.inf)
        for number, count in enumerate(counts):
            if count <= STEPS:
                reached[number, count:] = best[: STEPS + 1 - count] + values[number]
        best = reached.min(axis=0)
        taken.append(reached.argmin(axis=0).astype(np.uint8))
    left, plan = STEPS, []
    for choices, counts in zip(reversed(taken), reversed(steps), strict=True):
        plan.append(int(choices[left]))
        left -= counts[plan[-1]]
    return tuple(reversed(plan))


@dataclass(frozen=True)
class Problem:
    goal: Goal
    bytes: Column
    time: Column
    """All zeros where the target is not timed."""
    error: Column
    must_narrow: bool
    """Whether the widest plan narrows nothing, and so is no answer to a recipe that asks for quantization."""
    most_bytes: float = math.inf
    most_time: float = math.inf
    tables: Collection[int] = ()
    """The numbers of the units that are tables."""

    @property
    def objective(self) -> Column:
        if self.goal != "fastest":
            return self.bytes if self.goal == "smallest" else self.error
        time, weights = total(self.time, least(self.time)), sum(each[0] for each in self.bytes) / 4
        price = PRICE_OF_SIZE * (time or 1) / weights
        return [
            own
            + size
            * (price + (CROWDING * own.min() * 4 / size[0] if number in self.tables and size[0] else 0))
            for number, (own, size) in enumerate(zip(self.time, self.bytes, strict=True))
        ]

    def solve(self, budget: float) -> Plan:
        """The best plan with at most `budget` error. Where there is none, the truest within the size limit."""
        need, limit = (self.bytes, self.most_bytes) if self.goal == "truest" else (self.error, budget)
        side = self.bytes if self.goal == "fastest" else self.time
        objective, found = self.objective, None
        for blend in BLENDS:
            weight = blend * total(objective, found) / (total(side, found) or 1) if found else 0
            blended = [a + weight * b for a, b in zip(objective, side, strict=True)]
            if (plan := self._narrowing(blended, need, limit)) is None:
                break
            if total(self.bytes, plan) <= self.most_bytes and total(self.time, plan) <= self.most_time:
                return plan
            found = found or plan
        return self.truest()

    def truest(self) -> Plan:
        return self._narrowing(self.error, self.bytes, self.most_bytes) or least(self.bytes)

    def _narrowing(self, objective: Column, need: Column, limit: float) -> Plan | None:
        plan = knapsack(objective, need, limit)
        if plan is None or any(plan) or not self.must_narrow:
            return plan
        room = limit - total(need, plan)
        changes = [
            (values[number] - values[0], unit, number)
            for unit, values in enumerate(objective)
            for number in range(1, len(values))
            if need[unit][number] - need[unit][0] <= room
        ]
        if not changes:
            return None
        _, unit, number = min(changes)
        return (*plan[:unit], number, *plan[unit + 1 :])
