"""The margin that each kind of gate needs, for a plan to pass it on other data about nine times in ten.

A strain is the factor by which squared error would have to shrink for the gate to keep its margin.
"""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np

from tensorsmith.compiler.validation.gates import Verdict
from tensorsmith.signature import Array

Z = 1.28
LEAST_MARGIN, MOST_MARGIN = 1.1, 2.0
PEAK_MARGIN = 1.5
"""For a largest error, and more for each doubling of the rows among which it is sought."""
PEAK_GROWTH = 0.15
LEAST_RATE = 0.5
"""Of its limit. Data too small to resolve the limit would ask for far less, though failing only costs another plan."""
SURE_COUNT = 30
"""With this many changed answers, counting them is better than estimating."""
UNBOUNDED = 1e12
"""The strain of NaN, or of any error against a limit of none."""


@dataclass(frozen=True)
class Strain:
    gate: str
    output: str
    ratio: float


def ratio(value: float, limit: float) -> float:
    found = value / limit if limit > 0 else UNBOUNDED if value else 0.0
    return min(found, UNBOUNDED) if math.isfinite(value) else UNBOUNDED


def of_distance(verdict: Verdict, growth: float) -> Strain:
    """For a mean or a largest error. `growth` is the size of the validation data over that of the measured."""

    def squared(value: float) -> float:
        return 1 - value if verdict.gate == "min_cosine" else value if verdict.gate == "max_kl" else value**2

    value = max(squared(verdict.measure.value), 0.0) if math.isfinite(verdict.measure.value) else math.inf
    if verdict.gate == "max_abs_error":
        margin = PEAK_MARGIN * (1 + PEAK_GROWTH * math.log2(max(growth, 1)))
    elif 0 < value < math.inf:
        low, high = map(squared, verdict.measure.interval)
        deviation = abs(high - low) / (2 * 1.96) / value * math.sqrt(1 + 1 / growth)
        margin = min(max(1 + Z * deviation, LEAST_MARGIN), MOST_MARGIN)
    else:
        margin = 1.0
    return Strain(verdict.gate, verdict.output, ratio(value * margin, squared(verdict.limit)))


def of_rate(rate: float, limit: float, judged: float) -> float:
    """For a share of `judged` answers that change. It grows with the error's root, and is a Poisson count."""
    beyond = math.floor(limit * judged + 1e-9) + 1
    # Wilson and Hilferty's form of the mean at which the count stays below `beyond`.
    mean = beyond * (1 - 1 / (9 * beyond) - Z / (3 * math.sqrt(beyond))) ** 3
    allowed = min(max(mean / judged, LEAST_RATE * limit), limit / math.sqrt(LEAST_MARGIN) or math.inf)
    return ratio(rate**2, allowed**2)


def of_drop(mean: float, deviation: float, limit: float) -> float:
    """For a metric's drop, whose `mean` grows with the squared error, and whose `deviation` with its root."""
    if limit <= 0:
        return ratio(mean + deviation, limit)
    a, b = LEAST_MARGIN * mean / limit, Z * deviation / limit
    return ratio(((b + math.sqrt(b * b + 4 * a)) / 2) ** 2, 1)


def flip_rate(source: Array, engine: Array) -> float:
    """The share of rows whose best class changes, from two `[rows, classes]` log-probabilities.

    Too few change to be counted. So it is how densely the closest calls lie, times how far their margins move.
    """
    count, rows = int((source.argmax(axis=1) != engine.argmax(axis=1)).sum()), len(source)
    if count >= SURE_COUNT:
        return count / rows
    pair = np.argpartition(-source, 1, axis=1)[:, :2]
    before, after = (-np.diff(np.take_along_axis(each, pair, 1), axis=1)[:, 0] for each in (source, engine))
    closest = np.argsort(before)[: math.ceil(2 * math.sqrt(rows))]
    closest = closest[np.isfinite(before[closest])]
    moves = np.abs(after[closest] - before[closest]) / (2 * before[closest].max(initial=1e-30))
    return max(float(np.minimum(moves, 0.5).sum()), count - math.sqrt(count)) / rows


def auc_drop(source: Array, engine: Array, judged: float) -> tuple[float, float]:
    """Its mean and deviation on `judged` rows, from two `[rows, 2]` log-probabilities and no labels.

    It takes a row's chance of being positive to rise evenly with its rank.
    """

    def ranks(logs: Array) -> Array:
        _, places, counts = np.unique(logs[:, 1] - logs[:, 0], return_inverse=True, return_counts=True)
        return np.asarray((np.cumsum(counts) - counts / 2)[places] / len(logs))

    moved = float(np.mean(np.square(ranks(source) - ranks(engine))))
    positive = float(np.clip(np.exp(source[:, 1]).mean(), 0.02, 0.98))
    return 2 * moved, math.sqrt(moved * 2 / 3 / (positive * (1 - positive)) / judged)
