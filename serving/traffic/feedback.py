"""Remembers who answered each request, so that a click or a reward can be credited to that head and artifact."""

from __future__ import annotations

import itertools
import secrets
from collections import OrderedDict
from collections.abc import Iterator
from typing import Literal, get_args

import orjson
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from tensorsmith.serving.calls import Shed
from tensorsmith.serving.metrics import Metrics
from tensorsmith.serving.releases import Releases
from tensorsmith.serving.traffic.course import Course
from tensorsmith.serving.traffic.exploration import Explorer, arm_of
from tensorsmith.serving.traffic.stores import Store, StoreDownError, key_of

Outcome = Literal["accepted", "unknown", "repeated"]

SETTLED = b"settled"
MOST_VERSIONS = 6
MOST_HEADS = 100
OTHERS = "(others)"


class Feedback(Collector):
    """In a shared store, any server can take a request's feedback. Each learns from what reaches it."""

    def __init__(
        self,
        name: str,
        store: Store,
        ttl: float,
        releases: Releases,
        explorer: Explorer | None,
        metrics: Metrics,
    ) -> None:
        self._name, self._store, self._ttl = name, store, ttl
        self._releases, self._explorer = releases, explorer
        self._prefix, self._numbers = secrets.token_hex(8), itertools.count()
        self._outcomes = metrics.counter("feedback", "Clicks and rewards that were sent.", "outcome")
        for outcome in get_args(Outcome):
            self._outcomes.labels(outcome)
        self._tallies: OrderedDict[str, dict[str, list[float]]] = OrderedDict()
        """Requests and their reward, by version and head."""
        metrics.registry.register(self)

    def remember(self, course: Course) -> str:
        """Returns the request's id."""
        release, head = course.release, course.head() or ""
        id = course.call.id or f"{self._prefix}-{next(self._numbers):x}"
        record = orjson.dumps([release.version, head, course.segment, arm_of(release, head)])
        self._store.leave(self._key(id), record, self._ttl)
        self._tally(release.version, head)[0] += 1
        return id

    async def take(self, id: str, reward: float) -> Outcome:
        try:
            stored = await self._store.swap(self._key(id), SETTLED)
        except StoreDownError:
            raise Shed("store", "the store that remembers requests does not answer. Try again") from None
        outcome: Outcome = "repeated" if stored == SETTLED else "unknown"
        if record := _read(stored):
            outcome = "accepted"
            version, head, segment, arm = record
            if version in self._tallies:
                self._tally(version, head)[1] += reward
            for release in self._releases.serving():
                if self._explorer and release.version == version:
                    self._explorer.reward(release, segment, arm, reward)
        self._outcomes.labels(outcome).inc()
        return outcome

    def collect(self) -> Iterator[Metric]:
        labels = ("version", "adapter")
        served = CounterMetricFamily(
            "tensorsmith_head_requests", "Answers that may be rewarded.", labels=labels
        )
        rewards = CounterMetricFamily("tensorsmith_reward", "The sum of their rewards.", labels=labels)
        by_head = GaugeMetricFamily("tensorsmith_head_reward_rate", "Reward for each answer.", labels=labels)
        whole = GaugeMetricFamily(
            "tensorsmith_artifact_reward_rate", "Reward for each answer.", labels=labels[:1]
        )
        for version, heads in list(self._tallies.items()):
            tallies = {head: tuple(tally) for head, tally in heads.copy().items()}
            for head, (count, reward) in tallies.items():
                served.add_metric([version, head], count)
                rewards.add_metric([version, head], reward)
                by_head.add_metric([version, head], reward / max(1, count))
            count, reward = (sum(each[place] for each in tallies.values()) for place in (0, 1))
            whole.add_metric([version], reward / max(1, count))
        yield from (served, rewards, by_head, whole)

    def _tally(self, version: str, head: str) -> list[float]:
        if version not in self._tallies:
            self._tallies[version] = {}
            if len(self._tallies) > MOST_VERSIONS:
                self._tallies.popitem(last=False)
        self._tallies.move_to_end(version)
        heads = self._tallies[version]
        return heads.get(head) or heads.setdefault(head if len(heads) < MOST_HEADS else OTHERS, [0.0, 0.0])

    def _key(self, id: str) -> str:
        return key_of(self._name, "requests", id)


def _read(stored: bytes | None) -> list[str] | None:
    try:
        record = orjson.loads(stored or b"")
    except orjson.JSONDecodeError:
        return None
    if not isinstance(record, list) or len(record) != 4 or not all(isinstance(x, str | None) for x in record):
        return None
    return [each or "" for each in record]
