"""Plans a pipeline's steps, several of which are in flight. It knows no device, model, thread or clock."""

from __future__ import annotations

from collections import deque
from dataclasses import dataclass
from typing import Generic

from tensorsmith.runtime.adapters.slots import Adapter
from tensorsmith.runtime.decoding.counters import Counters
from tensorsmith.runtime.decoding.pool import BlockPool
from tensorsmith.runtime.decoding.scheduler import S, Scheduler
from tensorsmith.runtime.decoding.sequence import Chunk

SHORTEST_CHUNK = 16
"""Fewer tokens of a prompt than this are not worth streaming the weights for once more."""
FULL_RATE_CHUNK = 32
"""From this many tokens on, a core's arithmetic hides the streaming."""
CHUNKS_A_STAGE = 4


def chunk_tokens(backlog: int, depth: int, step_tokens: int) -> int:
    """Stages idle while the first chunk of the prompts enters and the last leaves, so chunks are kept short."""
    wanted = max(min(-(-backlog // depth), FULL_RATE_CHUNK), -(-backlog // (CHUNKS_A_STAGE * depth)))
    return max(min(wanted, step_tokens // (2 * depth)), min(SHORTEST_CHUNK, max(1, step_tokens // 2)))


@dataclass(slots=True)
class Flight(Generic[S]):
    chunks: list[Chunk[S]]
    awaited_by: set[S]
    """Its sequences, less those that have ended or been preempted since it was planned."""
    adapters: set[Adapter]
    """They keep their slots until it lands, whatever becomes of the sequences."""


class OverlappedScheduler(Scheduler[S]):
    """Shares the work among `depth` steps, so that each stage has one while the others are elsewhere.

    Every stage takes the steps in order. So a prompt's next chunk need not wait for the last, and a block may be
    given back and taken again under a step in flight: its new owner writes to it only after that step.
    """

    def __init__(
        self, pool: BlockPool, counters: Counters, step_tokens: int, adapter_slots: int, depth: int
    ) -> None:
        super().__init__(pool, counters, step_tokens, adapter_slots)
        self.flights: deque[Flight[S]] = deque()
        """The steps that are planned, oldest first. The owner takes off each that lands."""
        self._depth = depth

    def plan(self) -> list[Chunk[S]]:
        """The next step, which joins `flights`. It is empty if all must wait for a step to land."""
        chunks: list[Chunk[S]] = []
        running, before = self.running, len(self.running)
        seats, left = self._shares()
        # Preemption shortens the list from its end, which this loop has not reached.
        for sequence in running:
            ready = len(sequence.tokens) - sequence.computed
            if ready == 1 and seats and (chunk := self._extend(sequence, 1)):
                chunks.append(chunk)
                seats -= 1
            elif ready > 1 and left and (chunk := self._extend(sequence, left)):
                chunks.append(chunk)
                left -= chunk.stop - chunk.start
        if self.waiting and left and before == len(running) < self._most_running:
            self._admit(chunks, left)
        if chunks:
            self._draft(chunks)
            sequences = {chunk.sequence for chunk in chunks}
            self.flights.append(
                Flight(chunks, sequences, {each.adapter for each in sequences if each.adapter})
            )
        return chunks

    def adapters(self) -> set[Adapter]:
        return super().adapters().union(*(flight.adapters for flight in self.flights))

    def _shares(self) -> tuple[int, int]:
        """How many single tokens a step takes (a `depth`th of those ready or in flight), and how many of prompts."""
        runs = [chunk.stop - chunk.start for flight in self.flights for chunk in flight.chunks]
        runs += [len(sequence.tokens) - sequence.computed for sequence in self.running]
        singles = runs.count(1)
        backlog = sum(runs) - singles
        for sequence in self.waiting:
            if backlog >= CHUNKS_A_STAGE * self._step_tokens:
                break
            backlog += len(sequence.tokens)
        return -(-singles // self._depth), chunk_tokens(backlog, self._depth, self._step_tokens)

    def _release(self, sequence: S) -> None:
        super()._release(sequence)
        for flight in self.flights:
            flight.awaited_by.discard(sequence)
