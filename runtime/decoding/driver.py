"""Shares one batcher among threads, with no thread of its own: a caller that has to wait runs the steps for all."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable
from contextlib import suppress
from queue import Empty, SimpleQueue
from typing import Any

from tensorsmith.errors import CLOSED, RunError
from tensorsmith.runtime.decoding.batcher import Batcher
from tensorsmith.runtime.decoding.requests import Request

NAP_SECONDS = 0.25
"""A sleeper is woken at once. It looks for itself this often, in case its waker was interrupted."""

Bell = SimpleQueue[None]


class Driver:
    """It takes no lock, so a finalizer or a signal's handler may cancel, and a fork inherits none that is held."""

    def __init__(self, batcher: Batcher[Any]) -> None:
        self._batcher = batcher
        self._seats: dict[int, Bell] = {}
        """By process, the caller that is in the batcher."""
        self._sleepers: dict[Bell, Callable[[], bool]] = {}

    def submit(self, requests: Iterable[Request]) -> None:
        if self._batcher.closed:
            raise RunError(CLOSED)
        self._batcher.arrivals.extend(requests)

    def wait(self, request: Request, tokens: int | None = None) -> None:
        """Returns when `request` has ended, or has more than `tokens` tokens."""
        self.wait_until(
            lambda: request.outcome is not None or (tokens is not None and len(request.tokens) > tokens)
        )

    def wait_until(self, ready: Callable[[], bool]) -> None:
        """Any thread may call `ready`. It must hold once the requests that it looks at have ended."""
        if ready():
            return
        bell, process = Bell(), os.getpid()
        if self._forked_in_a_step(process):
            raise RunError(
                "this process was forked while another thread was generating, so the engine's state is unknown. "
                "Load the artifact again in this process"
            )
        # Not `finally`: an interrupt may strike within the first `_leave`.
        try:
            while not ready():
                if self._seats.setdefault(process, bell) is bell:
                    self._batcher.work(process, step=True)
                    if self._sleepers:
                        self._sleepers.pop(bell, None)
                        self._wake(successor=False)
                elif bell not in self._sleepers:
                    # It tries the seat once more before it sleeps, in case that was left in between.
                    self._sleepers[bell] = ready
                else:
                    with suppress(Empty):
                        bell.get(timeout=NAP_SECONDS)
            self._leave(process, bell)
        except BaseException:
            self._leave(process, bell)
            raise
        finally:
            self._tidy()

    def cancel(self, requests: Iterable[Request]) -> None:
        """Never waits. The blocks are back on return, or else when the step in flight ends."""
        self._batcher.cancellations.extend([request for request in requests if request.outcome is None])
        self._tidy()

    def close(self) -> None:
        self._batcher.closed = True
        self._tidy()

    def _tidy(self) -> None:
        """If the seat is taken, its holder does this on leaving."""
        while self._batcher.untidy:
            bell, process = Bell(), os.getpid()
            try:
                if self._forked_in_a_step(process) or self._seats.setdefault(process, bell) is not bell:
                    return
                self._batcher.work(process, step=False)
                self._leave(process, bell)
            except BaseException:
                self._leave(process, bell)
                raise

    def _leave(self, process: int, bell: Bell) -> None:
        if self._seats.get(process) is bell:
            del self._seats[process]
        if self._sleepers:
            self._sleepers.pop(bell, None)
            self._wake(successor=True)

    def _wake(self, *, successor: bool) -> None:
        """Wakes those that are served, and with `successor` one other, to take the seat."""
        for bell, ready in self._sleepers.copy().items():
            if ready():
                bell.put(None)
            elif successor:
                successor = False
                bell.put(None)

    def _forked_in_a_step(self, process: int) -> bool:
        """ONNX Runtime may then hold locks for a thread that this process does not have."""
        return bool(self._seats) and bool(self._seats.copy().keys() - {process})
