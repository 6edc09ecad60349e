"""Runs a canary beside the stable artifact, after the reply, and counts how far their answers differ."""

from __future__ import annotations

import asyncio
import logging
import math
from collections.abc import Awaitable, Callable

import numpy as np

from tensorsmith.serving.logs import describe, log
from tensorsmith.serving.metrics import Metrics
from tensorsmith.serving.release import Release
from tensorsmith.serving.traffic.breakers import Breakers
from tensorsmith.serving.traffic.course import is_finite
from tensorsmith.signature import Array, Batch

MOST_IN_FLIGHT = 256
DIFFERENCES = (0, 1e-6, 1e-5, 1e-4, 1e-3, 0.01, 0.03, 0.1, 0.3, 1, 3, 10)


class Shadow:
    def __init__(self, breakers: Breakers, metrics: Metrics) -> None:
        self._breakers = breakers
        self._outcomes = metrics.counter("shadow_requests", "Requests repeated on the canary.", "outcome")
        for outcome in ("same", "different", "failed", "dropped"):
            self._outcomes.labels(outcome)
        self._differences = metrics.histogram(
            "shadow_difference",
            "The largest difference between the canary's answer and the stable one.",
            DIFFERENCES,
        )
        self._tasks: set[asyncio.Task[None]] = set()

    def compare(
        self, stable: Batch, canary: Release, run: Callable[[], Awaitable[Batch]], tolerance: float
    ) -> None:
        """Never waits. What a slow or broken canary cannot take is dropped."""
        if len(self._tasks) >= MOST_IN_FLIGHT:
            self._outcomes.labels("dropped").inc()
            return
        canary.__enter__()
        self._tasks.add(task := asyncio.create_task(self._compare(stable, canary, run, tolerance)))
        task.add_done_callback(self._tasks.discard)
        task.add_done_callback(canary.__exit__)

    async def _compare(
        self, stable: Batch, canary: Release, run: Callable[[], Awaitable[Batch]], tolerance: float
    ) -> None:
        with self._breakers.of_artifact(canary).trial() as trial:
            if not trial.allowed:
                self._outcomes.labels("dropped").inc()
                return
            try:
                other = await run()
            except Exception as error:
                trial.worked = False
                self._outcomes.labels("failed").inc()
                log("canary failed", logging.WARNING, version=canary.version, **describe(error))
                return
            trial.worked = is_finite(other) or not is_finite(stable)
        gaps = {name: difference(stable[name], other[name]) for name in stable}
        self._outcomes.labels("same" if max(gaps.values()) <= tolerance else "different").inc()
        if math.isfinite(
            gap := max([gaps[name] for name in stable if stable[name].dtype.kind == "f"], default=0)
        ):
            self._differences.observe(gap)


def difference(first: Array, second: Array) -> float:
    """The largest in any element. It is infinite where shapes, NaNs or values that are no floats differ."""
    if first.shape != second.shape:
        return math.inf
    if first.dtype.kind != "f":
        return 0.0 if np.array_equal(first, second) else math.inf
    differing = (first != second) & ~(np.isnan(first) & np.isnan(second))
    gap = float(np.abs(first[differing].astype(np.float64) - second[differing]).max(initial=0))
    return math.inf if math.isnan(gap) else gap
