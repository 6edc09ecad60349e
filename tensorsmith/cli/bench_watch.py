"""What happens while `bench` times an engine: hits in its tables, the processor's cache misses, and memory's growth."""

from __future__ import annotations

import mmap
import os
import socket
import threading
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

from tensorsmith.cli.terminal import show_lines, show_table
from tensorsmith.runtime.engine import Engine
from tensorsmith.runtime.perf_events import Counters
from tensorsmith.runtime.threads import read_text
from tensorsmith.text_table import Table
from tensorsmith.units import format_bytes

COUNTS = "hits", "misses", "evictions", "bytes_read"
SAMPLES = 20
SHORTEST_INTERVAL_SECONDS = 0.05
WORDS = {"cache_references": "cache references", "cache_misses": "cache misses", "tlb_misses": "TLB misses"}


@contextmanager
def watch(engine: Engine, seconds: float, figures: dict[str, Any]) -> Iterator[None]:
    """Adds to `figures` at the end. Misses and memory are those of this process and of the ranks on its host."""
    before, host = engine.stats(), socket.gethostname()
    processes = {os.getpid(), *(rank["pid"] for rank in before.get("ranks", ()) if rank["host"] == host)}
    samples: list[tuple[float, int]] = []
    done, started = threading.Event(), time.perf_counter()

    def sample() -> None:
        pages = (read_text(Path(f"/proc/{each}/statm")).split()[1:2] for each in processes)
        samples.append(
            (time.perf_counter() - started, sum(int(n) for each in pages for n in each) * mmap.PAGESIZE)
        )

    def keep_sampling() -> None:
        while not done.wait(max(SHORTEST_INTERVAL_SECONDS, seconds / SAMPLES)):
            sample()

    with closing(Counters(processes)) as counters:
        (sampler := threading.Thread(target=keep_sampling, name="tensorsmith bench", daemon=True)).start()
        sample()
        try:
            yield
        finally:
            done.set()
            sampler.join()
        sample()
        counts, missing = counters.read()
    after = engine.stats().get("tables", {})
    figures["tables"] = {name: _since(before["tables"][name], each) for name, each in after.items()}
    figures["hardware_counters"] = {"counts": counts, "unavailable": missing}
    figures["memory"] = _growth(samples)


def _since(before: dict[str, Any], after: dict[str, Any]) -> dict[str, Any]:
    counts = {key: after[key] - before[key] for key in COUNTS}
    lookups = counts["hits"] + counts["misses"]
    return after | counts | {"hit_rate": counts["hits"] / lookups if lookups else None}


def _growth(samples: list[tuple[float, int]]) -> dict[str, Any] | None:
    """A cache that fills stops growing, and a leak does not, so the second half is told apart."""
    (_, first), (seconds, last) = samples[0], samples[-1]
    _, middle = min(samples, key=lambda each: abs(each[0] - seconds / 2))
    if not first:
        return None
    return {
        "seconds": seconds,
        "start_bytes": first,
        "end_bytes": last,
        "growth_bytes": last - first,
        "second_half_growth_bytes": last - middle,
        "samples": samples,
    }


def show_watched(figures: dict[str, Any]) -> None:
    rows = [
        [
            name,
            "no lookups" if each["hit_rate"] is None else f"{each['hit_rate']:.2%}",
            *(f"{each[key]:,}" for key in ("hits", "misses", "evictions")),
            format_bytes(each["bytes_read"]),
        ]
        for name, each in figures["tables"].items()
    ]
    if rows:
        show_table(Table("Tables", ["Table", "Hit rate", "Hits", "Misses", "Evictions", "Read"], rows))
    counts, missing = (figures["hardware_counters"][key] for key in ("counts", "unavailable"))
    lines = []
    if counts:
        lines.append(f"Processor: {', '.join(f'{count:,} {WORDS[name]}' for name, count in counts.items())}")
    for reason in dict.fromkeys(missing.values()):
        names = ", ".join(WORDS[name] for name, why in missing.items() if why == reason)
        lines.append(f"Not counted ({names}): {reason}")
    if memory := figures["memory"]:
        growth, late = (_signed(memory[key]) for key in ("growth_bytes", "second_half_growth_bytes"))
        lines.append(
            f"Memory growth in {memory['seconds']:,.1f} s: {growth} from {format_bytes(memory['start_bytes'])}, "
            f"and {late} in the second half"
        )
    else:
        lines.append("Memory growth: not measured, since this system has no /proc")
    show_lines(lines)


def _signed(size: int) -> str:
    return f"{'-' if size < 0 else '+'}{format_bytes(abs(size))}"
