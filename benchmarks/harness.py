"""Times several contenders in turn on the same work, and prints how they compare."""

from __future__ import annotations

import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import onnxruntime

from tensorsmith.runtime.threads import usable_cpus
from tensorsmith.signature import Batch

THREADS = usable_cpus()
SETTLE_SECONDS = 0.3
"""Long enough for one contender's idle threads to stop spinning before the next is timed."""
COMPILE = (
    "import sys, tensorsmith; from tensorsmith.runtime.timing import peak_memory; "
    "tensorsmith.compile(sys.argv[1], sys.argv[2]); print(peak_memory())"
)


def race(
    contenders: Mapping[str, Callable[[Batch], object]], batches: Sequence[Batch], rounds: int
) -> dict[str, float]:
    """Milliseconds for a batch: the median over rounds of the mean over `batches`.

    Each round gives every contender a turn, so that a drift in the machine's speed falls on all alike.
    """
    times: dict[str, list[float]] = {name: [] for name in contenders}
    for _ in range(rounds):
        for name, run in contenders.items():
            time.sleep(SETTLE_SECONDS)
            for batch in batches[-max(1, len(batches) // 10) :]:
                run(batch)
            started = time.perf_counter()
            for batch in batches:
                run(batch)
            times[name].append((time.perf_counter() - started) * 1000 / len(batches))
    return {name: statistics.median(each) for name, each in times.items()}


def onnx_runtime(path: Path) -> Callable[[Batch], Any]:
    """ONNX Runtime with its default optimizations, on as many threads as everyone else."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = THREADS
    options.log_severity_level = 3
    session = onnxruntime.InferenceSession(str(path), options, providers=["CPUExecutionProvider"])
    return lambda batch: session.run(None, batch)[0]


def cold_compile(recipe: Path, out: Path | None = None) -> tuple[float, int]:
    """The seconds taken and the peak memory, in a new process with an empty cache."""
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        command = [sys.executable, "-c", COMPILE, str(recipe), str(out or folder / "artifact")]
        environment = os.environ | {"TENSORSMITH_CACHE": str(folder / "cache")}
        started = time.perf_counter()
        peak = subprocess.check_output(command, env=environment)
        return time.perf_counter() - started, int(peak)


def folder_bytes(folder: Path) -> int:
    return sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())


def print_table(header: Sequence[str], rows: Sequence[Sequence[object]]) -> None:
    for row in (header, ["---"] * len(header), *rows):
        print("| " + " | ".join(map(str, row)) + " |")
    print(f"\n{THREADS} threads")
