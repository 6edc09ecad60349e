"""Carries requests through steps, from their arrival to their end. One thread is in it at a time."""

from __future__ import annotations

import os
import time
from collections import deque
from collections.abc import Sequence
from typing import Generic, TypeVar

from tensorsmith.errors import CLOSED, RunError
from tensorsmith.runtime.decoding.counters import Counters
from tensorsmith.runtime.decoding.pool import BlockPool
from tensorsmith.runtime.decoding.requests import Generation, Request
from tensorsmith.runtime.decoding.results import FinishReason
from tensorsmith.runtime.decoding.scheduler import Scheduler
from tensorsmith.runtime.decoding.sequence import Chunk
from tensorsmith.runtime.decoding.stepper import Stepper
from tensorsmith.runtime.executors.base import PoolLostError, StalePoolError
from tensorsmith.signature import Array

FORKED = "this request began before the process forked. Make it again in this process"

T = TypeVar("T", bound=Stepper)


class Batcher(Generic[T]):
    """Any thread may append to `arrivals` and `cancellations`, and set `closed`.

    Ctrl-C, or whatever a signal's handler raises, can strike between any two lines. So the scheduler is trusted
    only if the last thread finished its work. Otherwise it is built anew, which to the requests is a preemption.
    """

    def __init__(
        self, stepper: T, blocks: int, block_size: int, step_tokens: int, adapter_slots: int = 0
    ) -> None:
        self.arrivals: deque[Request] = deque()
        self.cancellations: deque[Request] = deque()
        self.closed = False
        self.counters = Counters()
        self._stepper: T | None = stepper
        self._step_tokens = step_tokens
        self.scheduler = self._new_scheduler(BlockPool(blocks, block_size), adapter_slots)
        self._live: dict[Request, None] = {}
        self._consistent = True
        self._process = os.getpid()

    @property
    def untidy(self) -> bool:
        """Whether something should be given back even if nobody waits for a step."""
        return bool(self.cancellations) or not self._consistent or (self.closed and self._stepper is not None)

    def work(self, process: int, *, step: bool) -> None:
        """Takes in what other threads left, and with `step` runs one."""
        trusted, self._consistent = self._consistent and process == self._process, False
        if not trusted:
            self._rebuild(process)
        # Each is taken off its queue last, so that an interrupt cannot lose it.
        while self.arrivals:
            if (request := self.arrivals[0]) not in self._live:
                self.counters.requests += 1
                self.counters.prompt_tokens += request.prompt_tokens
                self._start(request, process)
            self.arrivals.popleft()
        while self.cancellations:
            self._end(self.cancellations[0], "cancelled")
            self.cancellations.popleft()
        if self.closed:
            self._stepper = None
            for request in list(self._live):
                self._end(request, RunError(CLOSED))
        if step and self._stepper is not None:
            self._step(self._stepper)
        self._consistent = True

    def _new_scheduler(self, pool: BlockPool, adapter_slots: int) -> Scheduler[Request]:
        return Scheduler(pool, self.counters, self._step_tokens, adapter_slots)

    def _step(self, stepper: T) -> None:
        if not (chunks := self.scheduler.plan()):
            return
        try:
            logits = stepper.run(chunks)
        except (RunError, MemoryError) as error:
            self._fail([chunk.sequence for chunk in chunks], error)
        else:
            self._deliver(chunks, logits)

    def _fail(self, requests: Sequence[Request], error: Exception) -> None:
        """Ends a failed step's requests. If the pool went with it, so do all that had blocks, and the cache."""
        lost = isinstance(error, PoolLostError)
        # Where it went between steps, nothing has failed. To the requests, that is a preemption.
        if not isinstance(error, StalePoolError):
            for request in [*requests, *(self.scheduler.running if lost else ())]:
                self._end(request, error)
        if lost:
            self._rebuild(self._process)

    def _deliver(self, chunks: list[Chunk[Request]], logits: Array) -> None:
        now, row = time.perf_counter(), 0
        self.scheduler.commit(chunks)
        for chunk in chunks:
            if not chunk.rows:
                continue
            request, before = chunk.sequence, len(chunk.sequence.tokens)
            outcome: FinishReason | Exception | None
            try:
                outcome = request.accept(logits[row : row + chunk.rows], chunk.draft, now)
            except (RunError, MemoryError) as error:
                outcome = error
            row += chunk.rows
            if chunk.draft:
                self.scheduler.settle(chunk)
            if type(request) is Generation:
                self.counters.generated_tokens += len(request.tokens) - before
            if outcome is not None:
                self._end(request, outcome)

    def _start(self, request: Request, process: int) -> None:
        self._live[request] = None
        if request.outcome is not None:
            del self._live[request]
            return
        self.scheduler.add(request)
        if outcome := request.recover() if request.process == process else RunError(FORKED):
            self._end(request, outcome)

    def _end(self, request: Request, outcome: FinishReason | Exception) -> None:
        if request.outcome is not None:
            return
        failed = isinstance(outcome, Exception)
        if request in self._live:
            self.scheduler.remove(request, spoiled=failed)
        self.counters.failures += failed
        self.counters.cancellations += outcome == "cancelled"
        request.outcome = outcome
        self._live.pop(request, None)
        # A finished stream may be kept for long, and must not keep an unloaded adapter's file.
        request.adapter = None

    def _rebuild(self, process: int) -> None:
        pool = BlockPool(self.scheduler.pool.blocks, self.scheduler.pool.block_size)
        self.scheduler = self._new_scheduler(pool, self.scheduler.adapter_slots)
        self._process = process
        for request in list(self._live):
            self._start(request, process)
