"""Counts the hits and misses of the three cache levels."""

from __future__ import annotations

from collections.abc import Iterable

from tensorsmith.serving.metrics import Metrics

OUTCOMES = {
    "features": ("hit", "miss", "invalid", "down"),
    "results": ("hit", "miss", "shared", "down"),
    "cold_start": ("hit", "miss"),
}


class Lookups:
    def __init__(self, levels: Iterable[str], metrics: Metrics) -> None:
        family = metrics.counter("cache_lookups", "Lookups in each cache level.", "level", "outcome")
        self._series = {
            (level, each): family.labels(level, each) for level in levels for each in OUTCOMES[level]
        }

    def count(self, level: str, outcome: str) -> None:
        self._series[level, outcome].inc()
