"""Answers with the fallback head where an adapter is broken: it fails or is not finite, and the fallback is."""

from __future__ import annotations

import logging
from contextlib import ExitStack

import numpy as np

from tensorsmith.adapters import BASE, CHOSEN
from tensorsmith.errors import InputError
from tensorsmith.serving.calls import Refusal
from tensorsmith.serving.joining import BASE_MODEL
from tensorsmith.serving.logs import describe, log
from tensorsmith.serving.traffic.breakers import Breakers
from tensorsmith.serving.traffic.course import NOT_FINITE, Course, Run, is_finite
from tensorsmith.signature import Array, Batch, Signature


async def run_guarded(course: Course, run: Run, breakers: Breakers) -> Batch:
    release, adapter = course.release, course.adapter
    if adapter is None and release.heads:
        return await _run_routed(course, run, breakers)
    if adapter is not None and adapter != release.fallback and adapter in release.worker.adapters:
        return await _run_named(course, adapter, run, breakers)
    return await run(course, adapter)


async def _run_named(course: Course, adapter: str, run: Run, breakers: Breakers) -> Batch:
    outputs = None
    with breakers.of_adapter(course.release, adapter).trial() as trial:
        if trial.allowed:
            try:
                outputs = await run(course, adapter)
            except (InputError, Refusal):
                raise
            except Exception as error:
                log("adapter failed", logging.ERROR, adapter=adapter, **describe(error))
            if outputs is not None and is_finite(outputs):
                trial.worked = course.computed or None
                return outputs
        spare = await run(course, course.release.fallback)
        if outputs is not None and not is_finite(spare):
            return outputs
        if outputs is not None:
            log("adapter failed", logging.ERROR, adapter=adapter, error=NOT_FINITE)
        trial.worked = False
    course.adapter = course.release.fallback or BASE_MODEL
    course.fall_back("adapter")
    return spare


async def _run_routed(course: Course, run: Run, breakers: Breakers) -> Batch:
    """Which heads a request needs is known only after it has run. Only the rows of broken ones change."""
    release = course.release
    signature = release.manifest.signature
    outputs = await run(course, None)
    chosen, worked = outputs[CHOSEN], course.computed or None
    with ExitStack() as stack:
        trials = {
            head: stack.enter_context(breakers.of_adapter(release, release.heads[head]).trial())
            for head in set(chosen.ravel().tolist()) - {BASE}
            if release.heads[head] != release.fallback
        }
        barred = [head for head, trial in trials.items() if not trial.allowed]
        if not barred and is_finite(outputs):
            for trial in trials.values():
                trial.worked = worked
            return outputs
        spare = await run(course, release.fallback)
        finite = _finite_rows(signature, outputs)
        broken = ~finite & _finite_rows(signature, spare)
        for head, trial in trials.items():
            rows = chosen == head
            trial.worked = False if broken[rows].any() else worked if finite[rows].any() else None
            if trial.allowed and trial.worked is False:
                log("adapter failed", logging.ERROR, adapter=release.heads[head], error=NOT_FINITE)
    if not (moved := broken | np.isin(chosen, barred)).any():
        return outputs
    course.fall_back("adapter")
    return {
        spec.name: np.where(
            _along(moved, spare[spec.name], spec.batch_axis), spare[spec.name], outputs[spec.name]
        )
        for spec in signature.outputs
    }


def _finite_rows(signature: Signature, outputs: Batch) -> Array:
    finite = np.ones(len(outputs[CHOSEN]), bool)
    for spec in signature.outputs:
        if (array := outputs[spec.name]).dtype.kind == "f":
            finite &= np.isfinite(array).all(
                tuple(axis for axis in range(array.ndim) if axis != spec.batch_axis)
            )
    return finite


def _along(rows: Array, array: Array, axis: int | None) -> Array:
    return np.asarray(rows.any()) if axis is None else rows.reshape(-1, *[1] * (array.ndim - 1 - axis))
