"""The engine that `bench` times, and what the kernel and the ranks say happened meanwhile."""

from __future__ import annotations

import os
import socket
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

from tensorsmith.cli.bench_batches import Feed
from tensorsmith.cli.bench_runs import Runs
from tensorsmith.cli.bench_watch import show_watched, watch
from tensorsmith.cli.terminal import TerminalProgress, show_lines, show_table
from tensorsmith.errors import InputError
from tensorsmith.runtime.engine import Engine
from tensorsmith.runtime.loading import open_engine
from tensorsmith.runtime.numa.census import EVENTS
from tensorsmith.runtime.numa.demands import Replicas
from tensorsmith.runtime.ranks import Launch
from tensorsmith.runtime.timeline import Timeline
from tensorsmith.runtime.timing import FEWEST_RUNS, Latency, let_threads_settle, peak_memory
from tensorsmith.signature import Batch, Signature
from tensorsmith.text_table import Table
from tensorsmith.units import format_bytes, format_ms

LONGEST_WARMING_SECONDS = 5


class Session:
    def __init__(self, engine: Engine, timeline: Timeline | None) -> None:
        self.engine = engine
        self._timeline = timeline
        self._watched: dict[str, Any] = {}

    def measure(
        self, run: Callable[[Batch], object], feed: Feed, signature: Signature, seconds: float, *, warm: bool
    ) -> Latency:
        """With a caller for each replica. Their throughput is added up, and the latency is the slowest's."""
        timeline, callers = self._timeline, self.engine.stats()["replicas"]
        timed = timeline.span("run", rows=signature.count_rows(feed.first))(run) if timeline else run
        with ThreadPoolExecutor(callers) as pool:

            def call(runs: list[Runs], budget: float, fewest: int) -> None:
                spread = pool.map if callers > 1 else map
                list(spread(lambda each: each.time(timed, feed, signature, budget, fewest), runs))

            let_threads_settle()
            if warm:
                call([Runs() for _ in range(callers)], min(seconds / 10, LONGEST_WARMING_SECONDS), 2)
            runs = [Runs() for _ in range(callers)]
            with self.watching(seconds):
                call(runs, seconds, FEWEST_RUNS)
        found = [each.latency() for each in runs if each.count]
        return replace(
            max(found, key=lambda each: each.p99_ms),
            runs=sum(each.runs for each in found),
            rows_per_second=sum(each.rows_per_second for each in found),
        )

    def watching(self, seconds: float) -> AbstractContextManager[None]:
        return watch(self.engine, seconds, self._watched)

    def figures(self) -> dict[str, Any]:
        """But for what was watched, counters are those since the engine was loaded, warm-up included."""
        stats = self.engine.stats()
        figures = {key: stats[key] for key in ("target", "threads", "vector_path", "replicas", "numa")}
        ranks = stats.get("ranks", [])
        # Under the user's own launcher, rank 0 is this process.
        others = [
            rank for rank in ranks if (rank["host"], rank["pid"]) != (socket.gethostname(), os.getpid())
        ]
        figures["peak_memory_bytes"] = peak_memory() + sum(rank["peak_memory_bytes"] for rank in others)
        if "by_replica" in stats:
            figures["by_replica"] = [
                {key: each[key] for key in ("threads", "numa")} for each in stats["by_replica"]
            ]
        return (
            figures
            | self._watched
            | {key: stats[key] for key in ("mpi", "transport", "ranks") if key in stats}
        )


@contextmanager
def open_session(
    folder: Path, target: str | None, launch: Launch, replicas: Replicas, trace: Path | None
) -> Iterator[Session]:
    if trace and (trace.is_dir() or not os.access(trace if trace.exists() else trace.parent, os.W_OK)):
        raise InputError(f"--trace {trace} cannot be written. Give a file in a folder that you may write to")
    timeline, progress = Timeline() if trace else None, TerminalProgress()
    with open_engine(folder, target, launch, replicas, timeline) as engine:
        with progress.stage(f"Time {engine.target}"):
            yield Session(engine, timeline)
        if trace and timeline:
            with trace.open("w") as file:
                timeline.write(file)
            progress.note(f"Wrote {trace}, which ui.perfetto.dev opens. Tracing adds to the times")


def show_placement(figures: dict[str, Any]) -> None:
    show_watched(figures)
    numa, lines = figures["numa"], []
    if ranks := figures.get("ranks"):
        rows = [
            [
                *(str(rank[key]) for key in ("rank", "host", "threads")),
                *(format_ms(1000 * rank[key]) for key in ("compute_seconds", "collective_seconds")),
                _by_node(rank["numa"], "pages"),
                format_bytes(rank["peak_memory_bytes"]),
            ]
            for rank in ranks
        ]
        header = ["Rank", "Host", "Threads", "Compute", "Collectives", "Memory", "Peak memory"]
        show_table(Table(f"Ranks, over {figures['transport']}", header, rows))
    for number, replica in enumerate(figures.get("by_replica", ())):
        if replica["numa"]["loaded_pages"]:
            lines.append(f"Replica {number} loaded {_by_node(replica['numa'], 'loaded_pages')}")
    lines.append(f"Memory: {_by_node(numa, 'pages')}")
    if numa["misses"]:
        misses, remote = (sum(numa[key].values()) for key in EVENTS)
        lines.append(
            f"NUMA misses, system-wide: {misses:,} pages, with {remote:,} allocated from another node"
        )
    show_lines(lines)


def _by_node(numa: dict[str, Any], key: str) -> str:
    nodes = sorted(numa[key], key=int)
    sizes = (f"{format_bytes(numa[key][node] * numa['page_bytes'])} on node {node}" for node in nodes)
    return ", ".join(sizes) or "the system gives no NUMA information"
