"""What an artifact asks of a machine: its workers, their sizes, and the nodes of their GPUs."""

from __future__ import annotations

import reprlib
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from numbers import Integral
from typing import Literal

from tensorsmith.artifact.manifest import Manifest
from tensorsmith.errors import InputError, TensorsmithError
from tensorsmith.gpu import GPU_TARGETS
from tensorsmith.runtime.numa.choosing import enabled
from tensorsmith.runtime.numa.planner import Demand, count_replicas
from tensorsmith.runtime.numa.topology import Topology, device_node
from tensorsmith.runtime.tables import budgets
from tensorsmith.split import SplitRecord
from tensorsmith.units import format_bytes

Replicas = int | Literal["auto"] | None
MOST_REPLICAS = 64


def check_replicas(replicas: object) -> Replicas:
    if replicas is None:
        return None
    if isinstance(replicas, str) and replicas == "auto":
        return "auto"
    if (
        isinstance(replicas, Integral)
        and not isinstance(replicas, bool)
        and 1 <= int(replicas) <= MOST_REPLICAS
    ):
        return int(replicas)
    raise InputError(
        f'replicas must be "auto", for one a NUMA node, or a whole number from 1 to {MOST_REPLICAS}; '
        f"got {reprlib.repr(replicas)}"
    )


def refuse_copies(manifest: Manifest, target: str, replicas: Replicas) -> None:
    """A split or GPU target has one replica, which is also what "auto" gives."""
    if not isinstance(replicas, int) or replicas == 1:
        return
    if manifest.targets[target].split:
        raise InputError(
            f"replicas is {replicas}, and {manifest.name!r} is split, so its ranks already spread over the nodes. "
            "Leave replicas out, or compile without `split`"
        )
    if target in GPU_TARGETS:
        raise InputError(
            f"replicas is {replicas}, and an engine of the target {target!r} runs on one GPU. Leave replicas out, "
            "and start a process for each GPU with CUDA_VISIBLE_DEVICES"
        )
    if replicas > (most := budgets.most_replicas(manifest, target) or replicas):
        each = format_bytes(budgets.resident_bytes(manifest.targets[target]))
        raise InputError(
            f"replicas is {replicas}, and each replica's tables take {each}, so `place_tables.memory` has room for "
            f"{most} in one process. Ask for no more, or start several processes, which share the pinned rows"
        )


def of_size(topology: Topology, size: int, threads: int | None, replicas: Replicas) -> Demand:
    if replicas == "auto":
        replicas = count_replicas(topology, size, threads) if enabled() else 1
    return Demand((size,) * (replicas or 1), threads)


def of_engine(
    topology: Topology, manifest: Manifest, target: str, threads: int | None, replicas: Replicas
) -> Demand:
    """For a target that is not split."""
    record = manifest.targets[target]
    if target in GPU_TARGETS:
        return Demand((budgets.resident_bytes(record),), threads, homes=_homes(topology, 1))
    pool = manifest.decoder and manifest.decoder.pool
    size = manifest.target_bytes(target) + (pool.blocks * pool.block_bytes if pool else 0)
    size += budgets.resident_bytes(record) - budgets.file_bytes(record)
    demand = of_size(topology, size, threads, replicas)
    return replace(demand, sizes=demand.sizes[: budgets.most_replicas(manifest, target)])


def of_ranks(
    topology: Topology,
    manifest: Manifest,
    target: str,
    split: SplitRecord,
    ranks: Sequence[int],
    threads: int | None,
) -> Demand:
    """For those `ranks` that share `topology`. The first of them has the first GPU, and so on."""
    pool = manifest.decoder and manifest.decoder.pool

    def size(rank: int) -> int:
        own = [manifest.targets[target].shards[number] for number in split.shards_of(rank).values()]
        tables, record = sum(map(budgets.resident_bytes, own)), split.ranks[rank]
        if target in GPU_TARGETS:
            return tables
        others = max(0, record.weight_bytes - sum(map(budgets.file_bytes, own)))
        return tables + others + record.block_bytes * (pool.blocks if pool else 0)

    homes = _homes(topology, len(ranks)) if target in GPU_TARGETS else ()
    return Demand(tuple(map(size, ranks)), threads, split.group, homes)


def _homes(topology: Topology, gpus: int) -> tuple[int | None, ...]:
    """Empty if a GPU is missing, which its executor will put in words."""
    if len(topology.nodes) > 1:
        from tensorsmith.runtime.gpu.finding import find_gpu

        with suppress(TensorsmithError):
            return tuple(device_node(find_gpu(index).bus_id) for index in range(gpus))
    return ()
