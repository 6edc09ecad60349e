"""Partitions a hypergraph, whose vertices are rows and whose edges are bags, into pages of an exact size.

Parts are halved until each is a page, all those of one level at once. A halving starts from a few steps of diffusion,
which find the part's broad shape. It is then refined as in the Social Hash Partitioner (Kabiljo and others, 2017):
each row leans to the side where more of its bags are, and the rows that lean most fill each side.
"""

from __future__ import annotations

import numpy as np

from tensorsmith.passes.place_tables.use import SEED, Bags
from tensorsmith.signature import Array

ROW_BITS, LEAN_BITS = 20, 23
MOST_ROWS = 1 << ROW_BITS
"""A part's number, a row's lean and the row fit in one sort key."""
SKIP = 0.6
"""The chance that a bag does without one of its rows. Counting pages as if so smooths what a move gains."""
INERTIA = 0.5
HEAT = 0.1
"""How strongly each lookup of a row pulls it to the first half. Where bags show only noise, frequency decides."""


def partition(bags: Bags, heat: Array, first: int, size: int, rounds: int) -> Array:
    """The page of each of `len(heat)` rows. Page 0 has `first` of them, the last what is left, and the others `size`.

    No bag holds a row twice. `heat` is each row's lookups, on the scale of `bags`.
    """
    count, random = len(heat), np.random.default_rng(SEED)
    pages = 1 + max(0, -(-(count - first) // size))
    low, high = np.zeros(count, np.int64), np.full(count, pages)
    while (high - low).max() > 1:
        middle = (low + high + 1) // 2
        level = _Level(bags, heat, low, first + (middle - 1) * size)
        second = level.refine(level.diffuse(random, rounds), random, rounds)
        low, high = np.where(second, middle, low), np.where(second, high, middle)
        bags = level.cut(second)
    return low


class _Level:
    def __init__(self, bags: Bags, heat: Array, parts: Array, cuts: Array) -> None:
        """Each bag lies within one part. For each row, `cuts` is the position at which its second half starts."""
        self._rows, self._owners, self._sizes = bags.ids, bags.owners().astype(np.intp), np.diff(bags.bounds)
        self._starts = bags.bounds[:-1]
        self._heat, self._parts, self._cuts = heat, parts, cuts
        self._keys = parts << (LEAN_BITS + ROW_BITS) | np.arange(len(parts))

    def diffuse(self, random: np.random.Generator, rounds: int) -> Array:
        """Leans along which the rows of a bag lie close, with the hotter end first."""
        degrees = self._by_row(None)
        weights = np.maximum(1, np.bincount(self._parts, degrees))
        leans = random.standard_normal(len(degrees))
        for _ in range(rounds):
            means = np.add.reduceat(leans[self._rows], self._starts) / self._sizes
            leans = self._by_row(means[self._owners]) / np.maximum(1, degrees)
            leans -= (np.bincount(self._parts, leans * degrees) / weights)[self._parts]
        second = self._sides(leans)
        tilt = np.bincount(self._parts, np.where(second, self._heat, -self._heat))
        return np.where(tilt[self._parts] > 0, -leans, leans)

    def refine(self, start: Array, random: np.random.Generator, rounds: int) -> Array:
        """Whether each row goes to the second half."""
        second, leans = self._sides(start), np.zeros(len(start))
        skipped = SKIP ** np.arange(self._sizes.max(initial=0) + 1)
        for number in range(rounds):
            sides = second[self._rows]
            right = np.add.reduceat(sides, self._starts, dtype=np.intp)
            left = self._sizes - right
            # For a row on either side: the chance that the bag's other rows skip the left, less the right.
            pulls = np.stack([skipped[left - 1] - skipped[right], skipped[left] - skipped[right - 1]], 1)
            pull = self._by_row(pulls.ravel()[2 * self._owners + sides]) - HEAT * self._heat
            # If all rows moved at once, neighbours would swap places for ever.
            moving = random.random(len(leans)) < (0.5 if number else 1)
            leans = np.where(moving, INERTIA * leans + pull, leans)
            second = self._sides(leans)
        return second

    def cut(self, second: Array) -> Bags:
        """Each bag's rows on each side."""
        sides = second[self._rows]
        owners = self._owners + sides * len(self._sizes)
        order = np.argsort(sides, kind="stable")
        return Bags.of(self._rows[order], owners[order])

    def _by_row(self, values: Array | None) -> Array:
        return np.bincount(self._rows, values, len(self._parts)).astype(np.float64, copy=False)

    def _sides(self, leans: Array) -> Array:
        # With its sign flipped, and its other bits too if it is negative, a float sorts as an unsigned integer.
        bits = leans.astype(np.float32).view(np.int32)
        ranks = (bits ^ (bits >> 31 | np.int32(-(1 << 31)))).view(np.uint32) >> (32 - LEAN_BITS)
        order = np.sort(self._keys | ranks.astype(np.int64) << ROW_BITS) & (MOST_ROWS - 1)
        positions = np.empty_like(order)
        positions[order] = np.arange(len(order))
        second: Array = positions >= self._cuts
        return second
