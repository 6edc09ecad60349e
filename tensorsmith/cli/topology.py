"""`topology`: this machine's NUMA nodes, and where an engine's threads, ranks and memory would go."""

from __future__ import annotations

import math
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from tensorsmith.cli.options import AsJson, Replicas, Target, Threads, Verbose, read_replicas
from tensorsmith.cli.terminal import show_json, show_lines, show_table
from tensorsmith.errors import InputError
from tensorsmith.split import MOST_RANKS
from tensorsmith.text_table import Table
from tensorsmith.units import format_bytes

if TYPE_CHECKING:
    from tensorsmith.runtime.numa import demands
    from tensorsmith.runtime.numa.planner import Demand, Placement
    from tensorsmith.runtime.numa.topology import Topology


def topology(
    folder: Annotated[Path | None, typer.Argument(metavar="[DIR]", help="Plan for this artifact.")] = None,
    target: Target = None,
    threads: Threads = None,
    replicas: Replicas = None,
    ranks: Annotated[
        int | None, typer.Option(min=1, max=MOST_RANKS, help="Without DIR: plan for this many ranks.")
    ] = None,
    stages: Annotated[int, typer.Option(min=1, help="The pipeline stages among --ranks.")] = 1,
    as_json: AsJson = False,
    verbose: Verbose = False,
) -> None:
    """Show NUMA nodes, usable CPUs, and where threads, ranks and memory would go."""
    from tensorsmith.runtime.loading import check_threads
    from tensorsmith.runtime.numa.choosing import choose
    from tensorsmith.runtime.numa.topology import read_topology

    machine, threads, copies = read_topology(), check_threads(threads), read_replicas(replicas)
    if folder is None:
        if target:
            raise InputError("--target chooses among an artifact's targets. Give its DIR too")
        demand = _described(machine, threads, copies, ranks, stages)
    elif ranks or stages > 1:
        raise InputError("an artifact brings its own ranks. Leave out --ranks and --stages, or DIR")
    else:
        demand = _of_artifact(machine, folder, target, threads, copies)
    placements, _ = choose(machine, demand)
    kind = "rank" if demand.group else "replica" if len(placements) > 1 else "engine"
    if not as_json:
        _show(machine, kind, placements)
        return
    show_json(
        {
            "numa_information": machine.known,
            "nodes": [asdict(node) | {"cpus": node.cpus} for node in machine.nodes],
            "usable_cpus": machine.cpus,
            "cpu_quota": machine.quota if math.isfinite(machine.quota) else None,
            "threads": sum(each.threads for each in placements),
            "plan": [{"kind": kind, "number": n, **asdict(each)} for n, each in enumerate(placements)],
        }
    )


def _described(
    machine: Topology, threads: int | None, replicas: demands.Replicas, ranks: int | None, stages: int
) -> Demand:
    from tensorsmith.runtime.numa import demands
    from tensorsmith.runtime.numa.planner import Demand

    if (ranks or 1) % stages:
        raise InputError(f"--stages is {stages}, so --ranks must be a multiple of it")
    if ranks is None:
        return demands.of_size(machine, 0, threads, replicas)
    if replicas not in (None, "auto", 1):
        raise InputError("a split model has one replica. Leave out --replicas or --ranks")
    return Demand((0,) * ranks, threads, ranks // stages)


def _of_artifact(
    machine: Topology, folder: Path, target: str | None, threads: int | None, replicas: demands.Replicas
) -> Demand:
    from tensorsmith.artifact.manifest import read_manifest
    from tensorsmith.runtime.loading import choose_target
    from tensorsmith.runtime.numa import demands

    manifest = read_manifest(folder)
    name = choose_target(manifest, target)
    demands.refuse_copies(manifest, name, replicas)
    if split := manifest.targets[name].split:
        return demands.of_ranks(machine, manifest, name, split, range(len(split.ranks)), threads)
    return demands.of_engine(machine, manifest, name, threads, replicas)


def _show(machine: Topology, kind: str, placements: tuple[Placement, ...]) -> None:
    from tensorsmith.runtime.numa.topology import format_list

    nodes = [
        [
            str(node.id),
            format_list(node.cpus) or "none",
            str(len(node.cores)),
            f"{format_bytes(node.available)} of {format_bytes(node.memory)}"
            if node.memory
            else "none usable"
            if machine.known
            else "not known",
            " ".join(str(node.distance(other)) for other in machine.nodes),
        ]
        for node in machine.nodes
    ]
    show_table(Table("NUMA nodes", ["Node", "Usable CPUs", "Cores", "Available memory", "Distances"], nodes))
    rows = [
        [
            str(number),
            format_list(each.nodes),
            str(each.threads),
            "a core each: " + " ".join(map(format_list, each.pins))
            if each.pins
            else format_list(each.cpus) or "any",
            _memory(each),
        ]
        for number, each in enumerate(placements)
    ]
    show_table(Table("Plan", [kind.title(), "Nodes", "Threads", "CPUs", "Memory"], rows))
    lines = (
        [] if machine.known else ["The system gives no NUMA information, so the machine counts as one node"]
    )
    if math.isfinite(machine.quota):
        lines.append(f"The CPU quota is {machine.quota:g}, so engines use {machine.threads} by default")
    show_lines(lines)


def _memory(placement: Placement) -> str:
    from tensorsmith.runtime.numa.topology import format_list

    if placement.memory == "default":
        return "as the system chooses"
    how = "bound to node" if placement.memory == "bind" else "interleaved over nodes"
    return f"{how} {format_list(placement.memory_nodes)}" + ", without room for it all" * (not placement.fits)
