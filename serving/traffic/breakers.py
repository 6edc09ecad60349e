"""The server's breakers: one for the store, and one for each artifact and each version of an adapter."""

from __future__ import annotations

import logging
import math
import time
from collections.abc import Iterator
from functools import partial
from weakref import WeakKeyDictionary

from prometheus_client.core import GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from tensorsmith.serving.config.sections import CircuitBreaker
from tensorsmith.serving.logs import log
from tensorsmith.serving.metrics import Metrics
from tensorsmith.serving.release import Release
from tensorsmith.serving.releases import Releases
from tensorsmith.serving.traffic.breaker import Breaker, Policy, State

NEVER = Policy(math.inf, 0, 1, 1)
STORE_ALONE = Policy(0.3, 2.0, 20, 3)
"""A store has a breaker even if none is asked for, or each request would wait for it."""
MOST_SHOWN = 100


class Breakers(Collector):
    def __init__(self, section: CircuitBreaker | None, releases: Releases, metrics: Metrics) -> None:
        self._policy = Policy(**section.model_dump()) if section else NEVER
        self._releases = releases
        self._trips = metrics.counter("breaker_trips", "Times that a closed breaker opened.", "kind")
        for kind in ("store", "artifact", "adapter"):
            self._trips.labels(kind)
        self._artifacts: WeakKeyDictionary[Release, Breaker] = WeakKeyDictionary()
        self._adapters: WeakKeyDictionary[Release, dict[str, tuple[str, Breaker]]] = WeakKeyDictionary()
        self._store: Breaker | None = None
        metrics.registry.register(self)

    def of_store(self) -> Breaker:
        self._store = self._store or self._new(
            "store", STORE_ALONE if self._policy is NEVER else self._policy
        )
        return self._store

    def of_artifact(self, release: Release) -> Breaker:
        if (found := self._artifacts.get(release)) is None:
            found = self._artifacts[release] = self._new("artifact", self._policy, version=release.version)
        return found

    def of_adapter(self, release: Release, name: str) -> Breaker:
        """For an adapter in service. New weights under its name start closed."""
        known, weights = self._adapters.setdefault(release, {}), release.worker.adapters.get(name, "")
        if name not in known or known[name][0] != weights:
            known[name] = weights, self._new("adapter", self._policy, version=release.version, adapter=name)
        return known[name][1]

    def collect(self) -> Iterator[Metric]:
        family = GaugeMetricFamily(
            "tensorsmith_breaker_open",
            "1 unless the breaker is closed.",
            labels=("kind", "version", "adapter"),
        )
        states = {("store", "", ""): self._store.state} if self._store else {}
        for release in self._releases.serving() if self._policy is not NEVER else ():
            own = self._artifacts.get(release)
            states["artifact", release.version, ""] = own.state if own else "closed"
            adapters = [
                (name, breaker.state)
                for name, (weights, breaker) in self._adapters.get(release, {}).copy().items()
                if release.worker.adapters.get(name) == weights
            ]
            for name, state in sorted(adapters, key=lambda each: each[1] == "closed")[:MOST_SHOWN]:
                states["adapter", release.version, name] = state
        for labels, state in states.items():
            family.add_metric(labels, state != "closed")
        yield family

    def _new(self, kind: str, policy: Policy, **names: str) -> Breaker:
        return Breaker(policy, time.monotonic, partial(self._report, kind, names))

    def _report(self, kind: str, names: dict[str, str], state: State) -> None:
        if state == "open":
            self._trips.labels(kind).inc()
        log(f"breaker {state}", logging.WARNING if state == "open" else logging.INFO, kind=kind, **names)
