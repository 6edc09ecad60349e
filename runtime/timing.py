"""Times anything that runs a batch, the same way for an engine and for its source."""

from __future__ import annotations

import itertools
import re
import resource
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from tensorsmith.signature import Batch, Signature
from tensorsmith.synthetic import synthetic_batch

FEWEST_RUNS = 5
SETTLE_SECONDS = 0.01
SETTLE_TRIES = 50
MOST_BATCHES = 32
BATCH_BYTES = 32 << 20
PERCENTILES = (0, 5, 10, 25, 50, 75, 90, 95, 99, 100)


@dataclass(frozen=True)
class Latency:
    runs: int
    rows: int
    p50_ms: float
    p95_ms: float
    p99_ms: float
    p99_interval_ms: tuple[float, float]
    """The two runs between which the true p99 lies with about 95% confidence, given enough runs."""
    rows_per_second: float
    percentiles_ms: dict[str, float]


def timing_batches(signature: Signature, sizes: dict[str, int] | None = None) -> list[Batch]:
    """Many different batches, since repeating one would find all its table rows in the cache."""
    first = synthetic_batch(signature, sizes, one_run=True)
    count = min(MOST_BATCHES, BATCH_BYTES // (1 + sum(array.nbytes for array in first.values())))
    return [first, *(synthetic_batch(signature, sizes, seed, one_run=True) for seed in range(1, count))]


def measure(
    run: Callable[[Batch], object], batches: Sequence[Batch], rows: int, *, seconds: float, most_runs: int
) -> Latency:
    """Warms up, then runs for `seconds` or `most_runs`, whichever ends first. Each batch has `rows` rows."""

    def timed(budget: float, fewest: int, most: int) -> list[float]:
        times: list[float] = []
        deadline = time.perf_counter() + budget
        for batch in itertools.islice(itertools.cycle(batches), most):
            started = time.perf_counter()
            if started > deadline and len(times) >= fewest:
                break
            run(batch)
            times.append((time.perf_counter() - started) * 1000)
        return times

    let_threads_settle()
    timed(seconds / 10, 2, max(2, most_runs // 10))
    return summarise(timed(seconds, FEWEST_RUNS, most_runs), rows)


def summarise(milliseconds: Sequence[float], rows: int) -> Latency:
    times = np.sort(milliseconds)
    at = dict(zip(map(str, PERCENTILES), np.percentile(times, PERCENTILES).tolist(), strict=True))
    margin = 1.96 * np.sqrt(0.99 * 0.01 / len(times))
    low = np.quantile(times, 0.99 - margin, method="lower")
    high = np.quantile(times, min(1.0, 0.99 + margin), method="higher")
    speed = 1000 * rows / float(times.mean())
    return Latency(len(times), rows, at["50"], at["95"], at["99"], (float(low), float(high)), speed, at)


def let_threads_settle() -> None:
    """Idle BLAS and OpenMP threads spin for a while after their work, and would take a core from the timed runs."""
    for _ in range(SETTLE_TRIES):
        used = time.process_time()
        time.sleep(SETTLE_SECONDS)
        if time.process_time() - used < SETTLE_SECONDS / 4:
            return


def peak_memory() -> int:
    """The most that this process has held resident, in bytes."""
    status = Path("/proc/self/status")
    # On Linux, getrusage also counts what the parent held when it forked.
    if status.exists() and (found := re.search(r"VmHWM:\s*(\d+) kB", status.read_text())):
        return int(found[1]) * 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
