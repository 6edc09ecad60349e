"""One call on its way through one artifact, with what its reply will say of that."""

from __future__ import annotations

from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field

import numpy as np

from tensorsmith.adapters import BASE, CHOSEN
from tensorsmith.serving.calls import Call
from tensorsmith.serving.joining import BASE_MODEL
from tensorsmith.serving.release import Release
from tensorsmith.signature import Batch

NOT_FINITE = "NaN or infinity"
"""As a log's `error`."""


@dataclass(slots=True)
class Course:
    call: Call
    release: Release
    inputs: Batch
    adapter: str | None
    """The one that answers. None leaves it to the router, if there is one."""
    outputs: Batch = field(default_factory=dict)
    notes: dict[str, str | int | bool] = field(default_factory=dict)
    fallbacks: list[str] = field(default_factory=list)
    computed: bool = False
    """Whether the engine ran for it last time. A cached answer says nothing of an engine's health."""
    segment: str | None = None
    """Where the bandit counts it."""

    def head(self) -> str | None:
        """The adapter that answered most of its rows. None if it has no rows."""
        if self.adapter is not None or not (heads := self.release.heads):
            return self.adapter or BASE_MODEL
        chosen = self.outputs[CHOSEN].ravel()
        if not chosen.size:
            return None
        number = chosen.item(0) if chosen.size == 1 else int(np.bincount(chosen - BASE).argmax()) + BASE
        return BASE_MODEL if number == BASE else heads[number]

    def fall_back(self, reason: str) -> None:
        self.fallbacks.append(reason)


Run = Callable[[Course, str | None], Awaitable[Batch]]
"""The engine's outputs for a course's inputs, with the given adapter."""


def is_finite(outputs: Batch) -> bool:
    return all(array.dtype.kind != "f" or np.isfinite(array).all() for array in outputs.values())
