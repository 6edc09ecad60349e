"""Turns planned steps into the inputs of a graph, and has an executor run them."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Protocol

import numpy as np

from tensorsmith import decoder as step
from tensorsmith.adapters import BASE, INDEX, SLOTS, STORE
from tensorsmith.errors import InputError, RunError
from tensorsmith.runtime.adapters.slots import Adapter, Slots
from tensorsmith.runtime.decoding.sequence import Chunk, TokenSequence
from tensorsmith.runtime.executors.base import Executor, Feed, OverlappedSteps, Steps, StepShape
from tensorsmith.signature import Array

STEP_TOKENS = 512


class Stepper(Protocol):
    def run(self, chunks: Sequence[Chunk[TokenSequence]]) -> Array:
        """The chunks' rows of logits, in order. They are valid until the next call. A failure is a `RunError`."""


class AdaptedStepper:
    """Brings a step's adapters into slots first. A step holds every running sequence, so nothing else pins one."""

    def __init__(self, stepper: Stepper, slots: Slots) -> None:
        self._stepper = stepper
        self._slots = slots

    def run(self, chunks: Sequence[Chunk[TokenSequence]]) -> Array:
        _seat(chunks, self._slots)
        return self._stepper.run(chunks)


class PagedStepper:
    def __init__(self, steps: Steps, *, adapters: bool) -> None:
        self._steps = steps
        self._adapters = adapters

    def run(self, chunks: Sequence[Chunk[TokenSequence]]) -> Array:
        return self._steps.run(*self._feed(chunks))

    def _feed(self, chunks: Sequence[Chunk[TokenSequence]]) -> tuple[StepShape, Feed]:
        ids: list[int] = []
        positions: list[int] = []
        owners: list[int] = []
        rows: list[int] = []
        tables: list[int] = []
        slots: list[int] = []
        width = max([len(chunk.sequence.blocks) for chunk in chunks])
        for index, chunk in enumerate(chunks):
            sequence, start, stop = chunk.sequence, chunk.start, chunk.stop + len(chunk.draft)
            ids += sequence.tokens[start : chunk.stop]
            ids += chunk.draft
            positions += range(start, stop)
            owners += [index] * (stop - start)
            rows += range(len(ids) - chunk.rows, len(ids))
            tables += sequence.blocks
            tables += [0] * (width - len(sequence.blocks))
            if self._adapters:
                slots += [sequence.slot] * (stop - start)
        shape = StepShape(len(ids), len(rows), len(chunks), width)
        return shape, ids + positions + owners + rows + tables + slots


class OverlappedStepper(PagedStepper):
    """A pipeline's steps, of which `depth` may be in flight."""

    def __init__(self, steps: OverlappedSteps, slots: Slots | None) -> None:
        super().__init__(steps, adapters=slots is not None)
        self.depth = steps.depth
        self._overlapped = steps
        self._slots = slots

    def submit(self, chunks: Sequence[Chunk[TokenSequence]], pinned: Iterable[Adapter]) -> None:
        """The adapters in `pinned` keep their slots."""
        if self._slots:
            _seat(chunks, self._slots, pinned)
        self._overlapped.submit(*self._feed(chunks))

    def collect(self) -> Array:
        return self._overlapped.collect()

    def abandon(self) -> None:
        self._overlapped.abandon()


class UnpagedStepper:
    """For a graph without a pool: runs each sequence that wants logits from its start."""

    def __init__(self, executor: Executor, vocabulary: int, slots: Slots | None = None) -> None:
        self._slots = slots
        self._executor = executor
        self._vocabulary = vocabulary

    def run(self, chunks: Sequence[Chunk[TokenSequence]]) -> Array:
        parts = [np.empty((0, self._vocabulary), np.float32)]
        for chunk in chunks:
            if chunk.rows:
                ids = [*chunk.sequence.tokens[: chunk.stop], *chunk.draft]
                positions = np.arange(len(ids), dtype=np.int64)
                feed = {
                    step.INPUT_IDS: np.array(ids, np.int64),
                    step.POSITIONS: positions,
                    step.LOGIT_ROWS: positions[-chunk.rows :],
                }
                if slots := self._slots:
                    own = np.full(len(ids), chunk.sequence.slot, np.int64)
                    feed |= {SLOTS: own, STORE: slots.weights, INDEX: slots.index}
                try:
                    parts.append(self._executor.run(feed)[step.LOGITS])
                except InputError as error:
                    raise RunError(str(error)) from error
        return np.concatenate(parts)


def _seat(chunks: Sequence[Chunk[TokenSequence]], slots: Slots, pinned: Iterable[Adapter] = ()) -> None:
    """The scheduler admits no more adapters than there are slots, so they always fit."""
    adapters = [chunk.sequence.adapter for chunk in chunks if chunk.sequence.adapter]
    found = iter(slots.place(adapters, pinned) or ())
    for chunk in chunks:
        chunk.sequence.slot = next(found) if chunk.sequence.adapter else BASE
