"""`load`: chooses an artifact's target, checks its files, and opens it as one engine, replicas or ranks."""

from __future__ import annotations

import os
from contextlib import ExitStack, suppress
from numbers import Integral
from pathlib import Path

from tensorsmith.artifact.manifest import Manifest, read_manifest
from tensorsmith.errors import ArtifactError, InputError, TensorsmithError
from tensorsmith.paths import expand_home
from tensorsmith.runtime.engine import Engine
from tensorsmith.runtime.numa.binding import warn_once
from tensorsmith.runtime.numa.demands import Replicas, check_replicas, refuse_copies
from tensorsmith.runtime.numa.opening import open_placed
from tensorsmith.runtime.ranks import Hosts, Launch, RanksExecutor, follow
from tensorsmith.runtime.replicas import ReplicatedEngine
from tensorsmith.runtime.threads import usable_cpus
from tensorsmith.runtime.timeline import Timeline

MOST_THREADS = 1024


def load(
    path: str | os.PathLike[str],
    target: str | None = None,
    threads: int | None = None,
    *,
    hosts: Hosts = None,
    replicas: Replicas = None,
) -> Engine:
    """Checks the hashes of `target`'s files and opens it. The default is the recipe's first target.

    A split model's ranks start here, or on `hosts` such as `"a,b"` or `["a:4", "b:2"]`. Under `mpiexec` or `srun`
    the job's processes are the ranks: process 0 gets the engine, and the others serve it and then exit.

    `replicas="auto"` opens a copy on each NUMA node, and a number opens that many. They share `threads`.
    """
    return open_engine(
        expand_home(path), target, Launch(hosts, check_threads(threads)), check_replicas(replicas)
    )


def check_threads(threads: int | None) -> int | None:
    if threads is not None and (
        isinstance(threads, bool) or not isinstance(threads, Integral) or not 1 <= threads <= MOST_THREADS
    ):
        raise InputError(
            f"threads must be a whole number from 1 to {MOST_THREADS}, or None for all; got {threads!r}"
        )
    return threads and int(threads)


def open_engine(
    folder: Path, target: str | None, launch: Launch, replicas: Replicas, timeline: Timeline | None = None
) -> Engine:
    """`load`, with arguments that are already checked. `timeline` records what the engine does."""
    manifest = read_manifest(folder)
    while True:
        # A compile may swap the folder at any moment. What was opened counts only if it was there throughout.
        try:
            name = choose_target(manifest, target)
            refuse_copies(manifest, name, replicas)
            if split := manifest.targets[name].split:
                follow(folder, len(split.ranks), launch)
            elif launch.hosts is not None:
                raise InputError(
                    f"hosts was given, and {manifest.name!r} is not split, so it runs in this process. Leave "
                    "hosts out, or compile with `split` under `passes`"
                )
            manifest.verify(folder, manifest.files_to_run(name))
            outcome: Engine | TensorsmithError = _open(folder, manifest, name, launch, replicas, timeline)
        except TensorsmithError as error:
            outcome = error
        before, manifest = manifest, read_manifest(folder)
        if before == manifest:
            if isinstance(outcome, Engine):
                return outcome
            raise outcome
        if isinstance(outcome, Engine):
            outcome.close()


def _start(
    folder: Path,
    manifest: Manifest,
    target: str,
    launch: Launch,
    replicas: Replicas = None,
    timeline: Timeline | None = None,
) -> Engine:
    with ExitStack() as on_failure:
        engines = []
        if manifest.targets[target].split:
            ranks = RanksExecutor(folder, manifest, target, launch)
            on_failure.callback(ranks.close)
            if timeline:
                timeline.watch_ranks(ranks)
            engine = Engine(folder, manifest, target, launch.threads or usable_cpus(), executor=ranks)
            engines.append(engine)
            refused = [each for rank in engine._device["ranks"] for each in rank["numa"]["refused"]]
        else:
            for binding, executor in open_placed(folder, manifest, target, launch.threads, replicas):
                watched = timeline.watch(executor, len(engines)) if timeline else executor
                threads = binding.placement.threads
                engine = Engine(folder, manifest, target, threads, executor=watched, binding=binding)
                engines.append(on_failure.enter_context(engine))
            refused = [each for engine in engines for each in engine._binding.refused]
        warn_once(refused, stacklevel=5)
        on_failure.pop_all()
    return engines[0] if len(engines) == 1 else ReplicatedEngine(engines)


def _open(
    folder: Path,
    manifest: Manifest,
    target: str,
    launch: Launch,
    replicas: Replicas,
    timeline: Timeline | None,
) -> Engine:
    """Never falls back to another target, but names those that do open here."""
    try:
        return _start(folder, manifest, target, launch, replicas, timeline)
    except TensorsmithError as error:
        usable = []
        for other in (name for name in manifest.targets if name != target):
            with suppress(TensorsmithError):
                manifest.verify(folder, manifest.files_to_run(other))
                _start(folder, manifest, other, Launch(threads=1)).close()
                usable.append(other)
        if usable:
            error.args = (f"{error}\nTargets of this artifact that can run here: {', '.join(usable)}",)
        raise


def choose_target(manifest: Manifest, target: str | None) -> str:
    if target is None:
        return next(iter(manifest.targets))
    if target not in manifest.targets:
        raise ArtifactError(
            f"{manifest.name!r} was not built for target {target!r}. It has {', '.join(manifest.targets)}: choose "
            "one of those, or add the target to the recipe and compile again"
        )
    return target
