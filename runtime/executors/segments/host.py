"""A shard of the `onnx` target: a session for each segment, and collectives on arrays between them."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from tensorsmith.artifact.manifest import TargetRecord
from tensorsmith.decoder import PoolRecord
from tensorsmith.runtime.adapters.slots import Slots
from tensorsmith.runtime.executors.base import Feed, Pins, StepShape
from tensorsmith.runtime.executors.cpu import CpuExecutor
from tensorsmith.runtime.executors.peers import Peers
from tensorsmith.runtime.executors.segments.agenda import Agenda
from tensorsmith.runtime.executors.steps import BoundSteps
from tensorsmith.runtime.tables.totals import add_tables
from tensorsmith.signature import Array, Batch


class HostSegments:
    """One thread uses it. Each segment maps the part of the pool that it alone reads."""

    def __init__(
        self, folder: Path, shard: TargetRecord, gives: Sequence[str], peers: Peers, threads: int, pins: Pins
    ) -> None:
        self._segments = [
            CpuExecutor(folder, each, threads, pins, takes_turns=True) for each in shard.segments
        ]
        self._agenda = Agenda([each.session for each in self._segments], shard.meetings, gives)
        self.inputs = self._agenda.inputs
        self._peers = peers
        self._steps: list[BoundSteps] = []

    def run(self, batch: Batch) -> Batch:
        return self._agenda.follow(batch, lambda number, own: self._segments[number].run(own), self._meet)

    def share(self, slots: Slots) -> None:
        """The sessions read them in place."""

    def open_steps(self, pool: PoolRecord, vocabulary: int, slots: Slots | None) -> HostSegments:
        self._steps = [each.open_steps(pool, vocabulary, slots) for each in self._segments]
        return self

    def run_leg(self, shape: StepShape, feed: Feed, given: Batch) -> Batch:
        return self._agenda.follow(
            given, lambda number, own: self._steps[number].run_leg(shape, feed, own), self._meet
        )

    def stats(self) -> dict[str, Any]:
        return self._segments[0].stats() | add_tables(each.stats() for each in self._segments)

    def _meet(self, name: str, kind: str, x: Array) -> Array:
        with self._peers.together(name):
            return self._peers.exchange(kind, x)
