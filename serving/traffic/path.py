"""A call's way through the optional parts, from the outside in: canary, breaker, features, heads, cache, worker."""

from __future__ import annotations

import asyncio
import logging
from collections.abc import Awaitable
from dataclasses import replace

from tensorsmith.errors import InputError
from tensorsmith.serving.calls import Answer, Call, Refusal, Shed
from tensorsmith.serving.config import Config
from tensorsmith.serving.joining import Request
from tensorsmith.serving.logs import describe, log
from tensorsmith.serving.metrics import Metrics
from tensorsmith.serving.release import Release
from tensorsmith.serving.releases import Releases
from tensorsmith.serving.traffic import canary as buckets
from tensorsmith.serving.traffic import rules
from tensorsmith.serving.traffic.course import NOT_FINITE, Course, is_finite
from tensorsmith.serving.traffic.heads import run_guarded
from tensorsmith.serving.traffic.parts import Parts
from tensorsmith.serving.worker import Worker
from tensorsmith.signature import Batch


class Traffic:
    """For one event loop."""

    def __init__(self, config: Config, releases: Releases, parts: Parts, metrics: Metrics) -> None:
        self._config, self._releases, self._parts = config, releases, parts
        self._fallbacks = metrics.counter("fallbacks", "Answers that came from a fallback.", "reason")
        for reason in ("features", "adapter", "canary"):
            self._fallbacks.labels(reason)

    async def answer(self, call: Call, pinned: Release | None) -> Answer:
        """A call that is `pinned` to an artifact is answered by no other."""
        stable, canary, settings = (
            pinned or self._releases.stable,
            self._releases.canary,
            self._releases.rollout,
        )
        if pinned or not (canary and settings and buckets.takes(settings, call) and canary.takes(call)):
            with stable:
                course = await self._on_breaker(stable, call)
        elif settings.shadow:
            with stable, canary:
                course = await self._with_shadow(stable, canary, call, settings.tolerance, settings.timeout)
        else:
            with stable, canary:
                course = await self._on_canary(stable, canary, call, settings.timeout)
        return self._reply(course)

    async def _on_canary(self, stable: Release, canary: Release, call: Call, timeout: float) -> Course:
        """The canary is at fault for whatever it cannot answer and the stable artifact can."""
        if not stable.takes(call):
            return await self._on_breaker(canary, call)
        loop, course, failure = asyncio.get_running_loop(), None, None
        with self._parts.breakers.of_artifact(canary).trial() as trial:
            if trial.allowed:
                try:
                    course = await self._on(
                        canary, replace(call, deadline=min(call.deadline, loop.time() + timeout))
                    )
                except Exception as error:
                    failure = error
                if course and is_finite(course.outputs):
                    trial.worked = course.computed or None
                    return course
            spare = await self._on_breaker(stable, call)
            if course and not is_finite(spare.outputs):
                return course
            # A request that set its own short deadline may get here by the stable artifact's cache.
            late = loop.time() >= call.deadline
            no_store = isinstance(failure, Shed) and failure.reason == "store"
            trial.worked = None if late or no_store else False
        if trial.allowed and not no_store:
            cause = describe(failure) if failure else {"error": NOT_FINITE}
            log("canary failed", logging.WARNING, version=canary.version, **cause)
        spare.fall_back("canary")
        return spare

    async def _with_shadow(
        self, stable: Release, canary: Release, call: Call, tolerance: float, timeout: float
    ) -> Course:
        course = await self._on_breaker(stable, call)

        async def repeat() -> Batch:
            later = replace(call, deadline=asyncio.get_running_loop().time() + timeout)
            copy = Course(later, canary, course.inputs, course.adapter)
            was_cold = cold = "features" in course.fallbacks
            if canary.feature_version != stable.feature_version and self._parts.features:
                copy.inputs = call.inputs
                await self._parts.features.fill(copy)
                cold = bool(copy.fallbacks)
            if call.adapter is None and (cold or was_cold):
                copy.adapter = canary.fallback if cold else None
            return await self._run_afresh(copy, copy.adapter)

        self._parts.shadow.compare(course.outputs, canary, repeat, tolerance)
        return course

    def _on_breaker(self, release: Release, call: Call) -> Awaitable[Course]:
        """For an artifact that has no fallback."""
        return self._on_trial(release, call) if self._config.circuit_breaker else self._on(release, call)

    async def _on_trial(self, release: Release, call: Call) -> Course:
        with self._parts.breakers.of_artifact(release).trial() as trial:
            if not trial.allowed:
                raise Shed(
                    "breaker", "the model is failing, and its circuit breaker is open. Try again later"
                )
            try:
                course = await self._on(release, call)
            except (InputError, Refusal):
                raise
            except Exception:
                trial.worked = False
                raise
            trial.worked = course.computed or None
            return course

    async def _on(self, release: Release, call: Call) -> Course:
        parts = self._parts
        release.check(call)
        course = Course(call, release, call.inputs, call.adapter)
        if parts.features:
            await parts.features.fill(course)
            if course.fallbacks and course.adapter is None:
                course.adapter = release.fallback
        await self._with_heads(course, cached=True)
        if parts.explorer and call.adapter is None and not course.fallbacks:
            return await parts.explorer.explore(course, self._with_heads)
        return course

    async def _with_heads(self, course: Course, *, cached: bool = False) -> None:
        run = self._run_cached if cached else self._run_afresh
        if self._config.circuit_breaker:
            course.outputs = await run_guarded(course, run, self._parts.breakers)
        else:
            course.outputs = await run(course, course.adapter)

    def _run_cached(self, course: Course, adapter: str | None) -> Awaitable[Batch]:
        if results := self._parts.results:
            return results.run(course, *self._admit(course, adapter))
        return self._run_afresh(course, adapter)

    def _run_afresh(self, course: Course, adapter: str | None) -> Awaitable[Batch]:
        worker, request = self._admit(course, adapter)
        course.computed = True
        return worker.batcher.submit(request, course.call.deadline)

    def _admit(self, course: Course, adapter: str | None) -> tuple[Worker, Request]:
        worker = course.release.worker
        request = worker.admit(course.inputs, adapter)
        if self._config.workers:
            target = rules.choose(self._config.workers, request.rows, course.call.scene, adapter)
            worker = course.release.workers[target] if target else worker
            course.notes["target"] = worker.engine.target
        return worker, request

    def _reply(self, course: Course) -> Answer:
        notes = course.notes
        if course.adapter is not None and course.adapter != course.call.adapter:
            notes["adapter"] = course.adapter
        if course.fallbacks:
            notes["fallback"] = ",".join(course.fallbacks)
            for reason in course.fallbacks:
                self._fallbacks.labels(reason).inc()
        rewarded = self._parts.explorer or self._releases.canary
        id = self._parts.feedback.remember(course) if rewarded else None
        return Answer(course.outputs, course.release.version, notes or None, id)
