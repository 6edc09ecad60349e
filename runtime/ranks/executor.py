"""The executor of a split target: it hands batches and steps to the ranks."""

from __future__ import annotations

import weakref
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from tensorsmith.adapters import INDEX, STORE
from tensorsmith.artifact.manifest import Manifest
from tensorsmith.decoder import PoolRecord
from tensorsmith.errors import ArtifactError, InputError, RunError
from tensorsmith.gpu import GPU_TARGETS
from tensorsmith.runtime.adapters.slots import Slots
from tensorsmith.runtime.ranks import gpus, inherited, micro_batches, mpiexec
from tensorsmith.runtime.ranks.crew import Crew
from tensorsmith.runtime.ranks.launch import SLOWEST_READ, Launch, deal
from tensorsmith.runtime.ranks.messages import GIVEN, INPUTS, Kind, Message
from tensorsmith.runtime.ranks.spawned import SpawnedRanks
from tensorsmith.runtime.ranks.steps import PipelinedSteps, RankSteps
from tensorsmith.runtime.tables.totals import add_tables
from tensorsmith.signature import Batch

STATS_SECONDS = 2.0
"""After this long, `stats` gives the last figures that it has."""


class Span(NamedTuple):
    """Times are nanoseconds since 1970, by the rank's host."""

    start: int
    end: int
    name: str


class RanksExecutor:
    """Safe to call from many threads. It reads no shard itself: each rank checks and opens its own."""

    def __init__(self, folder: Path, manifest: Manifest, target: str, launch: Launch) -> None:
        if (split := manifest.targets[target].split) is None:
            raise ArtifactError(f"the target {target!r} is not split, so it has no ranks")
        self._stages = split.stages
        self._signature = None if manifest.decoder else manifest.signature
        count = len(split.ranks)
        hosts = deal(launch.hosts, count)
        setup = {
            "folder": str(folder.absolute()),
            "manifest": manifest.to_json(),
            "target": target,
            "threads": launch.threads,
            "stall_seconds": launch.stall_seconds,
            "load_seconds": launch.load_seconds + manifest.target_bytes(target) / SLOWEST_READ,
        }
        world = inherited.find_world(count, launch)
        if world is None:
            if target in GPU_TARGETS and not hosts:
                gpus.require_gpus(target, count)
            mpiexec.check_available()
            inherited.warn_if_unjoined()
        self._check_ids = gpus.id_check(folder, manifest.targets[target])
        self._crew = crew = Crew(
            world.lend if world else partial(SpawnedRanks, count, hosts),
            Message(Kind.SETUP, setup),
            launch.stall_seconds,
            ring=len(split.legs) > split.stages,
        )
        weakref.finalize(self, crew.close)
        try:
            self._figures: list[dict[str, Any]] = crew.start()["figures"]
        except BaseException:
            crew.close()
            raise
        if world:
            world.close_engine = crew.close

    def run(self, batch: Batch) -> Batch:
        if self._check_ids:
            self._check_ids(batch)
        # Each rank has its own copy of these.
        whole = {name: array for name, array in batch.items() if name not in (STORE, INDEX)}
        signature = self._signature
        if signature and len(parts := micro_batches.cut(signature, whole, self._stages)) > 1:
            # An error's positions would be those of a part, so the whole batch is run for its words.
            with suppress(InputError):
                return micro_batches.join(signature, self._run(parts))
        return self._run([whole])[0]

    def _run(self, parts: list[Batch]) -> list[Batch]:
        replies = self._crew.call(Message(Kind.BATCH, {}, {INPUTS: part}) for part in parts)
        return [reply.arrays[GIVEN] for reply in replies]

    def share(self, slots: Slots) -> None:
        self._crew.inbox.slots = slots

    def open_steps(self, pool: PoolRecord, vocabulary: int, slots: Slots | None) -> RankSteps:
        """The ranks read the pool's sizes from the manifest."""
        self._crew.inbox.slots = slots
        self._crew.call([Message(Kind.OPEN)])
        return (
            PipelinedSteps(self._crew, self, self._stages)
            if self._stages > 1
            else RankSteps(self._crew, self)
        )

    def stats(self) -> dict[str, Any]:
        crew = self._crew
        with suppress(RunError):
            if crew.serving:
                self._figures = self._ask({"for": "figures"}, STATS_SECONDS)
        ranks = [dict(each) for each in self._figures]
        return {
            "vector_path": ranks[0]["vector_path"],
            "mpi": ranks[0]["mpi"],
            "transport": " and ".join(sorted({each["transport"] for each in ranks})),
            "ranks": ranks,
            "ranks_serving": crew.serving,
            "restarts": crew.restarts,
            "last_fault": crew.inbox.fault,
            **add_tables(ranks),
        }

    def trace(self, on: bool) -> None:
        """Has the ranks record spans from now on, or no more. A restart switches it off."""
        self._ask({"for": "trace", "on": on})

    def spans(self) -> list[list[Span]]:
        """For each rank, its legs and the collectives within them since the last call, in order of their starts."""
        return [sorted(Span(*span) for span in spans) for spans in self._ask({"for": "spans"})]

    def close(self) -> None:
        """Ends the ranks, once the calls in flight are done."""
        self._crew.close()

    def _ask(self, question: dict[str, Any], seconds: float = float("inf")) -> list[Any]:
        answers: list[Any] = self._crew.call([Message(Kind.ASK, question)], seconds)[0].head["answers"]
        return answers
