"""What a rank says of itself: its figures for `stats`, and its spans for a trace."""

from __future__ import annotations

import time
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from tensorsmith.runtime.numa.binding import Binding
from tensorsmith.runtime.numa.census import Census
from tensorsmith.runtime.ranks.inside.collectives import Collectives
from tensorsmith.runtime.ranks.inside.seat import LegExecutor
from tensorsmith.runtime.tables.totals import add_tables
from tensorsmith.runtime.timing import peak_memory

MOST_SPANS = 1 << 20


class Meter:
    """The worker writes, and the courier reads."""

    def __init__(
        self,
        facts: dict[str, Any],
        executors: Sequence[LegExecutor],
        collectives: Collectives,
        binding: Binding,
        census: Census,
    ) -> None:
        """`facts` are the figures that never change."""
        self._facts = executors[0].stats() | facts
        self._executors = executors
        self._collectives = collectives
        self._binding = binding
        self._census = census
        self._compute_seconds = 0.0
        self._legs = 0
        self._tracing = False
        self._spans: deque[tuple[int, int, str]] = deque(maxlen=MOST_SPANS)

    @contextmanager
    def leg(self, name: str) -> Iterator[None]:
        start, waited = time.monotonic_ns(), self._collectives.seconds()
        try:
            yield
        finally:
            end = time.monotonic_ns()
            self._compute_seconds += (end - start) / 1e9 - (self._collectives.seconds() - waited)
            self._legs += 1
            if self._tracing:
                self._spans.append((start, end, name))

    def figures(self) -> dict[str, Any]:
        """This rank's entry in `stats()["ranks"]`."""
        return self._facts | {
            "legs_run": self._legs,
            "compute_seconds": self._compute_seconds,
            "collectives": self._collectives.count(),
            "collective_seconds": self._collectives.seconds(),
            "peak_memory_bytes": peak_memory(),
            "numa": self._binding.figures() | self._census.figures(),
            **add_tables(each.stats() for each in self._executors),
        }

    def answer(self, question: dict[str, Any]) -> object:
        if question["for"] == "trace":
            self._tracing = question["on"]
            self._collectives.trace(self._tracing)
            return None
        if question["for"] == "spans":
            spans = [self._spans.popleft() for _ in range(len(self._spans))] + self._collectives.take_spans()
            epoch = time.time_ns() - time.monotonic_ns()
            return [(start + epoch, end + epoch, name) for start, end, name in spans]
        return self.figures()
