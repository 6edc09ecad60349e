"""Shares slots among calls that run side by side: each pins the adapters that it reads."""

from __future__ import annotations

import itertools
import os
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from queue import Empty, SimpleQueue
from typing import TypeVar

from tensorsmith.runtime.adapters.slots import Adapter, Slots

NAP_SECONDS = 0.25
"""A waiter is woken at once. It looks for itself this often, in case its waker was interrupted."""

T = TypeVar("T")
Bell = SimpleQueue[None]


@dataclass(slots=True)
class Callers:
    """Those of one process. A forked child starts without the parent's, whose threads it does not have."""

    pins: dict[object, Sequence[Adapter]] = field(default_factory=dict)
    line: dict[object, Bell] = field(default_factory=dict)
    """Only the first may change slots. Nobody passes it, so it gets room once the calls in flight end."""

    def leave(self, caller: object) -> None:
        self.pins.pop(caller, None)
        if self.line:
            self.line.pop(caller, None)
            self.wake()

    def wake(self) -> None:
        if first := next(iter(self.line.copy().values()), None):
            first.put(None)


class Leases:
    """It takes no lock. A reader pins and then looks at the line; a writer joins the line and then looks at pins."""

    def __init__(self, slots: Slots, kept: Callable[[], Sequence[Adapter]]) -> None:
        """`kept` gives the adapters that always stay. Its answer may change only within a `run` that is `alone`."""
        self._slots = slots
        self._kept = kept
        self._callers: dict[int, Callers] = {}

    def callers(self) -> Callers:
        return self._callers.get(process := os.getpid()) or self._callers.setdefault(process, Callers())

    def run(
        self, adapters: Sequence[Adapter], work: Callable[[list[int]], T], *, alone: bool = False
    ) -> T | None:
        """Calls `work` with their slots. Returns None instead if they cannot fit beside those that are kept.

        With `alone`, no slot changes until it returns.
        """
        callers, bell = self.callers(), Bell()
        # Not `finally`: an interrupt may strike within the first `leave`.
        try:
            callers.pins[bell] = adapters
            if alone or callers.line or (found := self._slots.find(adapters)) is None:
                callers.leave(bell)
                found = self._wait(callers, bell, adapters)
                if not alone:
                    del callers.line[bell]
                    callers.wake()
            result = None if found is None else work(found)
            callers.leave(bell)
        except BaseException:
            callers.leave(bell)
            raise
        return result

    def _wait(self, callers: Callers, bell: Bell, adapters: Sequence[Adapter]) -> list[int] | None:
        callers.line[bell] = bell
        while True:
            if next(iter(callers.line.copy())) is bell:
                pins = callers.pins.copy()
                found = self._slots.place(adapters, itertools.chain(self._kept(), *pins.values()))
                if found is not None or not pins:
                    callers.pins[bell] = adapters
                    return found
            with suppress(Empty):
                bell.get(timeout=NAP_SECONDS)
