"""Times one caller's runs for as long as is asked, in memory that does not grow, since `bench` reports growth."""

from __future__ import annotations

import random
import time
from collections.abc import Callable
from dataclasses import replace

import numpy as np

from tensorsmith.cli.bench_batches import Feed
from tensorsmith.runtime.timing import Latency, summarise
from tensorsmith.signature import Batch, Signature

KEPT_RUNS = 1 << 17
"""Of more runs than this, the percentiles come from an even sample."""


class Runs:
    def __init__(self) -> None:
        self.count = self._rows = 0
        self._seconds = 0.0
        self._milliseconds = np.ones(KEPT_RUNS, np.float32)
        self._random = random.Random(0)

    def time(
        self, run: Callable[[Batch], object], feed: Feed, signature: Signature, seconds: float, fewest: int
    ) -> None:
        """Taking a batch is not timed."""
        deadline = time.perf_counter() + seconds
        while (self.count < fewest or time.perf_counter() < deadline) and (batch := feed.take()) is not None:
            started = time.perf_counter()
            run(batch)
            taken = time.perf_counter() - started
            place = self.count if self.count < KEPT_RUNS else self._random.randint(0, self.count)
            if place < KEPT_RUNS:
                self._milliseconds[place] = 1000 * taken
            self.count += 1
            self._rows += signature.count_rows(batch)
            self._seconds += taken

    def latency(self) -> Latency:
        found = summarise(self._milliseconds[: self.count].tolist(), round(self._rows / self.count))
        return replace(found, runs=self.count, rows_per_second=self._rows / self._seconds)
