"""Dynamic batching with no timer: whatever has arrived when the engine is free goes in together."""

from __future__ import annotations

import asyncio
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Executor
from contextlib import suppress
from dataclasses import dataclass
from functools import partial

from tensorsmith.serving.calls import end_of_wait, expired
from tensorsmith.serving.joining import Joiner, Request
from tensorsmith.signature import Batch

QUICK_SECONDS = 0.001
"""A batch that takes less runs on the event loop, since passing it to a thread and back would cost as much."""

Outcomes = Sequence[Batch | Exception]


@dataclass(slots=True, eq=False)
class Waiter:
    request: Request
    deadline: float
    outcome: asyncio.Future[Batch]
    alarm: asyncio.TimerHandle | None = None
    started: bool = False


class Batcher:
    """For one event loop. `run` gets the requests of one batch, at most `lanes` batches at a time."""

    def __init__(
        self,
        joiner: Joiner,
        run: Callable[[Sequence[Request]], Outcomes],
        threads: Executor,
        lanes: int,
        *,
        never_blocks: bool,
    ) -> None:
        """An engine that `never_blocks` only computes, so that its quick batches may run on the loop."""
        self._joiner, self._run, self._threads = joiner, run, threads
        self._free = lanes
        self._never_blocks = never_blocks
        self._quick_size = 0
        """Batches of up to this many input elements are known to be quick."""
        self._waiting: list[Waiter] = []
        self._due = False

    @property
    def waiting(self) -> int:
        return len(self._waiting)

    def submit(self, request: Request, deadline: float) -> asyncio.Future[Batch]:
        """Cancelling the future before its batch starts takes the request out."""
        loop = asyncio.get_running_loop()
        waiter = Waiter(request, deadline, loop.create_future())
        self._waiting.append(waiter)
        if not self._free:
            self._hold(loop, waiter)
        elif not self._due:
            # After the other requests that this turn of the loop has read.
            self._due = True
            loop.call_soon(self._start, loop)
        return waiter.outcome

    def _start(self, loop: asyncio.AbstractEventLoop) -> None:
        self._due = False
        now = loop.time()
        for waiter in self._waiting:
            if waiter.deadline <= now:
                _expire(waiter)
        self._waiting = [waiter for waiter in self._waiting if not waiter.outcome.done()]
        while self._waiting and self._free:
            if loop.time() - now > 4 * QUICK_SECONDS:
                # The answers so far go out first.
                self._due = True
                loop.call_soon(self._start, loop)
                return
            self._start_batch(loop, self._take())
        for waiter in self._waiting:
            self._hold(loop, waiter)

    def _hold(self, loop: asyncio.AbstractEventLoop, waiter: Waiter) -> None:
        """One that expires or leaves goes at once, so that a stalled engine does not make inputs pile up."""
        if not waiter.alarm:
            _set_alarm(loop, waiter)
            waiter.outcome.add_done_callback(lambda _: self._drop(waiter))

    def _drop(self, waiter: Waiter) -> None:
        if not waiter.started:
            with suppress(ValueError):
                self._waiting.remove(waiter)

    def _take(self) -> list[Waiter]:
        taken = [
            self._waiting[place] for place in self._joiner.take([each.request for each in self._waiting])
        ]
        for waiter in taken:
            waiter.started = True
        self._waiting = [waiter for waiter in self._waiting if not waiter.started]
        return taken

    def _start_batch(self, loop: asyncio.AbstractEventLoop, batch: list[Waiter]) -> None:
        requests = [waiter.request for waiter in batch]
        size = sum([array.size for request in requests for array in request.batch.values()])
        if size < self._quick_size:
            outcomes, seconds = self._timed(requests, time.perf_counter)
            if seconds > 2 * QUICK_SECONDS:
                self._quick_size = size // 2
            _settle(batch, outcomes)
            return
        self._free -= 1
        for waiter in batch:
            _set_alarm(loop, waiter)
        # A thread's wall time would count its wait for the interpreter.
        running = loop.run_in_executor(self._threads, self._timed, requests, time.thread_time)
        running.add_done_callback(partial(self._finish, loop, batch, size))

    def _timed(self, requests: Sequence[Request], clock: Callable[[], float]) -> tuple[Outcomes, float]:
        started = clock()
        try:
            outcomes = self._run(requests)
        except Exception as error:
            outcomes = [error] * len(requests)
        return outcomes, clock() - started

    def _finish(
        self,
        loop: asyncio.AbstractEventLoop,
        batch: list[Waiter],
        size: int,
        running: asyncio.Future[tuple[Outcomes, float]],
    ) -> None:
        self._free += 1
        outcomes, seconds = running.result()
        # A refusal is quick whatever the model costs.
        ran = not any(isinstance(each, Exception) for each in outcomes)
        if self._never_blocks and ran and seconds < QUICK_SECONDS:
            self._quick_size = max(self._quick_size, size + size // 4 + 1)
        _settle(batch, outcomes)
        if not self._due:
            self._start(loop)


def _set_alarm(loop: asyncio.AbstractEventLoop, waiter: Waiter) -> None:
    """For the end of its wait or, once it has started, for its deadline."""
    if waiter.alarm:
        waiter.alarm.cancel()
    due = waiter.deadline if waiter.started else end_of_wait(loop.time(), waiter.deadline)
    waiter.alarm = alarm = loop.call_at(due, _expire, waiter)
    waiter.outcome.add_done_callback(lambda _: alarm.cancel())


def _expire(waiter: Waiter) -> None:
    if not waiter.outcome.done():
        waiter.outcome.set_exception(expired(started=waiter.started))


def _settle(batch: Sequence[Waiter], outcomes: Outcomes) -> None:
    for waiter, outcome in zip(batch, outcomes, strict=True):
        if waiter.outcome.done():
            continue
        if isinstance(outcome, Exception):
            waiter.outcome.set_exception(outcome)
        else:
            waiter.outcome.set_result(outcome)
