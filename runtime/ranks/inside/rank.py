"""A rank's life with one engine: it meets the others, opens its shards, and works until it is told to stop."""

from __future__ import annotations

import os
import sys
import threading
import time
import traceback
from collections.abc import Callable
from contextlib import ExitStack, closing
from dataclasses import asdict
from pathlib import Path
from typing import Any, NoReturn

from mpi4py import MPI

from tensorsmith.artifact.manifest import parse_manifest
from tensorsmith.errors import ArtifactError, RunError
from tensorsmith.runtime.numa.binding import Binding
from tensorsmith.runtime.numa.census import Census
from tensorsmith.runtime.ranks.channel import Channel
from tensorsmith.runtime.ranks.inside import placement, transport
from tensorsmith.runtime.ranks.inside.collectives import Collectives
from tensorsmith.runtime.ranks.inside.courier import Courier
from tensorsmith.runtime.ranks.inside.doorbell import Doorbell
from tensorsmith.runtime.ranks.inside.exchange import gather, latecomers
from tensorsmith.runtime.ranks.inside.meter import Meter
from tensorsmith.runtime.ranks.inside.peers import MpiPeers, gpu_seat
from tensorsmith.runtime.ranks.inside.post import Post
from tensorsmith.runtime.ranks.inside.seat import Seat
from tensorsmith.runtime.ranks.inside.shard import Shard, open_shard
from tensorsmith.runtime.ranks.inside.worker import Worker
from tensorsmith.runtime.ranks.line import THREAD
from tensorsmith.runtime.ranks.members import Member
from tensorsmith.runtime.ranks.messages import Kind, Message, describe

BYSTANDER_SECONDS = 3.0


def serve(
    job: MPI.Intracomm,
    caller: Channel | None,
    fail: Callable[[Exception], object],
    folder: Path | None = None,
) -> bool:
    """False if rank 0 has no engine to serve. `fail` gets what the second thread raises.

    Only rank 0 has a `caller`. `folder` is for a rank that knows better than rank 0 where its shards are.
    """
    if (setup := gather(job, caller.receive().head if caller else None)[0]) is None:
        return False
    with ExitStack() as stack:
        last_word = _serve(job, setup, caller, fail, folder or Path(setup["folder"]), stack)
    if caller:
        caller.send(last_word)
    return True


def _serve(
    job: MPI.Intracomm,
    setup: dict[str, Any],
    caller: Channel | None,
    fail: Callable[[Exception], object],
    folder: Path,
    stack: ExitStack,
) -> Message:
    rank, target = job.rank, setup["target"]
    manifest = parse_manifest({key: value for key, value in setup["manifest"].items() if key != "checksum"})
    if (split := manifest.targets[target].split) is None:
        raise ArtifactError(f"the target {target!r} is not split")
    stage, place = divmod(rank, split.group)
    doorbell = stack.enter_context(closing(Doorbell()))
    met = gather(job, [asdict(Member.of_this_process(rank)), doorbell.name])
    members = [Member(**member) for member, _ in met]
    if caller:
        caller.send(Message(Kind.STARTED, {"members": [member for member, _ in met]}))
    # Neither is freed, so that a last beat that nobody has read can never reach the next engine.
    world, group = job.Dup(), MPI.Intracomm(job.Split(stage, place))
    facts: dict[str, Any] = {"rank": rank, "stage": stage, "place": place}
    facts |= {"host": members[rank].host, "pid": members[rank].pid}
    facts |= {"mpi": transport.library(), "transport": transport.to_next_rank(world, members)}

    gpu, sharers = gpu_seat(world, members[rank])

    shards: dict[int, Shard] = {}
    try:
        binding = placement.settle(world, members, manifest, target, split, setup["threads"])
        stack.callback(binding.release)
        binding.watch(threading.get_native_id())
        if MPI.Query_thread() < MPI.THREAD_MULTIPLE:
            raise RunError("this MPI was started without MPI_THREAD_MULTIPLE. Use a build that has it")
        facts["threads"] = binding.placement.threads
        collectives = Collectives(group)
        stack.callback(collectives.leave)
        seat = stack.enter_context(closing(Seat(target, MpiPeers(group, collectives, fail), gpu, sharers)))
        for leg, number in split.shards_of(rank).items():
            shards[leg] = open_shard(folder, manifest, target, number, split.legs[leg].gives, binding, seat)
        executors = [shard.executor for shard in shards.values()]
        meter = Meter(facts, executors, collectives, binding, Census(folder))
        outcome = {"figures": meter.figures(), "reads": {leg: shard.inputs for leg, shard in shards.items()}}
    except Exception as error:
        outcome = {"error": describe(error, rank)}
    for late in latecomers(world):
        if caller:
            caller.send(Message(Kind.LOADING, {"ranks": late}))
    outcomes = gather(world, outcome)
    if failed := [each for each in outcomes if "error" in each]:
        return Message(Kind.READY, failed[0])

    reads = [outcomes[leg.stage * split.group]["reads"][str(number)] for number, leg in enumerate(split.legs)]
    worker = Worker(rank, split, shards, reads, manifest.adapters, group, collectives, meter)
    post = Post(world, doorbell, [bell for _, bell in met])
    courier = Courier(rank, split, post, doorbell, caller, meter.answer, setup["stall_seconds"])
    if caller:
        caller.send(Message(Kind.READY, {"figures": [each["figures"] for each in outcomes]}))
    _work(worker, courier, binding, fail)
    return Message(Kind.STOP)


def _work(worker: Worker, courier: Courier, binding: Binding, fail: Callable[[Exception], object]) -> None:
    def carry() -> None:
        try:
            courier.run()
        except Exception as error:
            fail(error)

    # The courier shares the rank's memory, but may use any core that is free.
    with binding.entered(cpus=False):
        threading.Thread(target=carry, name=f"{THREAD} courier", daemon=True).start()
    with binding.entered(alone=True):
        while work := courier.work.get():
            if result := worker.run(work):
                courier.hand_on(result)
            # Or they would hold a batch's memory until the next one.
            del work, result


def crash(world: MPI.Intracomm, error: Exception) -> NoReturn:
    """Ends this process at once, which makes the launcher end the others."""
    if isinstance(error, MPI.Exception):
        # Most likely another rank has died, and should be seen to have died first.
        time.sleep(BYSTANDER_SECONDS)
    traceback.print_exception(error)
    print(f"rank {world.rank} ends: {error}", file=sys.stderr, flush=True)
    os._exit(1)
