"""The server's Prometheus metrics. A label's values come from the code or the artifacts, never from a client."""

from __future__ import annotations

from collections.abc import Callable
from functools import cache

from prometheus_client import (
    CollectorRegistry,
    Counter,
    Gauge,
    Histogram,
    ProcessCollector,
    disable_created_metrics,
)

SECONDS = (*(step / 10**power for power in (4, 3, 2, 1, 0) for step in (1, 2.5, 5)), 10, 30, 120, 600)
SIZES = tuple(2**power for power in range(13))
NO_VERSION = ""
"""For a request that no artifact saw."""


class Metrics:
    def __init__(self) -> None:
        disable_created_metrics()  # type: ignore[no-untyped-call]
        self.registry = CollectorRegistry()
        ProcessCollector(registry=self.registry)
        self._requests = self.counter("requests", "Requests that have ended.", "route", "status", "version")
        self._latency = self.histogram(
            "request_seconds", "From arrival to answer.", SECONDS, "route", "version"
        )
        self.first_token = self.histogram("first_token_seconds", "From arrival to the first token.", SECONDS)
        self.shed = self.counter("shed", "Requests refused with 503.", "reason")
        self.reloads = self.counter("reloads", "Attempts to put an artifact in service.", "outcome")
        self._batch_rows = self.histogram("batch_rows", "Rows in a batch.", SIZES, "target")
        self._batch_requests = self.histogram("batch_requests", "Requests in a batch.", SIZES, "target")
        self._series = cache(self._find_series)
        for reason in ("overload", "deadline", "memory", "draining", "breaker", "store"):
            self.shed.labels(reason)

    def counter(self, name: str, meaning: str, *labels: str) -> Counter:
        return Counter(name, meaning, labels, "tensorsmith", registry=self.registry)

    def gauge(self, name: str, meaning: str, *labels: str) -> Gauge:
        return Gauge(name, meaning, labels, "tensorsmith", registry=self.registry)

    def histogram(self, name: str, meaning: str, buckets: tuple[float, ...], *labels: str) -> Histogram:
        return Histogram(name, meaning, labels, "tensorsmith", registry=self.registry, buckets=buckets)

    def count_request(self, route: str, status: int, seconds: float, version: str = NO_VERSION) -> None:
        """Only answers are timed, since quick refusals would hide a slow server."""
        count, latency = self._series(route, status, version)
        count.inc()
        if latency:
            latency.observe(seconds)

    def batch_observer(self, target: str) -> Callable[[int, int], None]:
        in_requests, in_rows = self._batch_requests.labels(target), self._batch_rows.labels(target)

        def observe(requests: int, rows: int) -> None:
            in_requests.observe(requests)
            in_rows.observe(rows)

        return observe

    def forget(self, version: str) -> None:
        """Drops the series of an artifact that has long left service."""
        self._series.cache_clear()
        for family in (self._requests, self._latency):
            family.remove_by_labels({"version": version})

    def _find_series(self, route: str, status: int, version: str) -> tuple[Counter, Histogram | None]:
        latency = self._latency.labels(route, version) if status == 200 else None
        return self._requests.labels(route, str(status), version), latency
