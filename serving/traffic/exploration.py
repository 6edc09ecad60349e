"""Gives some requests to another head than the router's. A segment is a scene and the head that the router chose."""

from __future__ import annotations

import logging
import random
from collections import OrderedDict
from collections.abc import Awaitable, Callable
from dataclasses import replace
from itertools import islice
from weakref import WeakKeyDictionary

from tensorsmith.errors import InputError
from tensorsmith.serving.calls import Refusal
from tensorsmith.serving.config.fit import MOST_HEADS
from tensorsmith.serving.config.sections import Exploration
from tensorsmith.serving.logs import describe, log
from tensorsmith.serving.metrics import Metrics
from tensorsmith.serving.release import Release
from tensorsmith.serving.traffic.bandit import Segment
from tensorsmith.serving.traffic.course import NOT_FINITE, Course, is_finite
from tensorsmith.serving.traffic.stores import key_of

MOST_SEGMENTS = 4096


class Explorer:
    def __init__(self, section: Exploration, metrics: Metrics) -> None:
        self._section = section
        self._rng = random.Random(section.seed) if section.bandit else None
        self._explored = metrics.counter("explored", "Requests that went to another head than the router's.")
        self._segments: WeakKeyDictionary[Release, OrderedDict[str, Segment]] = WeakKeyDictionary()

    async def explore(self, course: Course, answer: Callable[[Course], Awaitable[None]]) -> Course:
        """`course` has its usual answer, which stands if the other head fails. `answer` must pass the cache by."""
        release, incumbent = course.release, course.head()
        if incumbent is None or (release.heads and incumbent not in release.heads):
            return course
        known = release.worker.adapters
        names = [name for name in self._section.heads or islice(list(known), MOST_HEADS) if name in known]
        arms = {arm_of(release, name): name for name in names}
        course.segment = key_of(course.call.scene, incumbent)
        segment = self._segment(release, course.segment)
        arm = segment.choose(list(arms), arm_of(release, incumbent), self._section.min_share, self._rng)
        # Counted before it runs, or all the requests in flight would pay the same debt.
        segment.served(arm)
        if (head := arms.get(arm, incumbent)) == incumbent:
            return course
        notes = {key: value for key, value in course.notes.items() if key != "cache"} | {"explored": True}
        other = replace(course, adapter=head, notes=notes, fallbacks=[])
        try:
            await answer(other)
            worked = not other.fallbacks and is_finite(other.outputs)
            if not is_finite(other.outputs) and is_finite(course.outputs):
                log("adapter failed", logging.ERROR, adapter=head, error=NOT_FINITE)
        except Exception as error:
            worked = False
            if not isinstance(error, InputError | Refusal):
                log("adapter failed", logging.ERROR, adapter=head, **describe(error))
        if not worked:
            course.segment = None
            return course
        self._explored.inc()
        return other

    def reward(self, release: Release, segment: str, arm: str, reward: float) -> None:
        if found := self._segments.get(release, OrderedDict()).get(segment):
            found.rewarded(arm, reward)

    def _segment(self, release: Release, name: str) -> Segment:
        segments = self._segments.setdefault(release, OrderedDict())
        if name not in segments:
            segments[name] = Segment()
            if len(segments) > MOST_SEGMENTS:
                segments.popitem(last=False)
        segments.move_to_end(name)
        return segments[name]


def arm_of(release: Release, head: str) -> str:
    """New weights under an old name get a new trial."""
    return f"{release.worker.adapters.get(head, '')}:{head}"
