"""Compiles, loads and serves a model that is larger than its memory caps, beside PyTorch under the same cap.

python -m benchmarks.tables.compiling --size 16GiB --folder /data/large
"""

from __future__ import annotations

import argparse
import json
import os
import sys
import tempfile
import time
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

from benchmarks.harness import folder_bytes, print_table
from benchmarks.tables.capped import Outcome, evict, run_capped, size, why_no_cap
from benchmarks.tables.large_model import RECIPE, make_model
from tensorsmith.units import format_bytes

# Each child prints when its first answer came, on a clock that all processes share.
TRAFFIC = """
import json, runpy, statistics, sys, time
from pathlib import Path
recipe, folder, batches = Path(sys.argv[1]), Path(sys.argv[2]), int(sys.argv[3])
traffic = runpy.run_path(str(recipe / "traffic.py"))["Traffic"].of(folder / "generated", seed=2)
"""
SERVE = """
run(traffic.batch(256))
ready, times = time.time(), [0.0] * (not batches)
for _ in range(batches):
    batch, started = traffic.batch(256), time.perf_counter()
    run(batch)
    times.append(time.perf_counter() - started)
print(json.dumps({"ready": ready, "median_ms": 1000 * statistics.median(times)}))
"""
OURS = """
import tensorsmith
engine = tensorsmith.load(folder / "artifact")
run = engine.run
"""
# Consecutive ids fill a cache with the fewest reads. Each table is asked for twice the rows that it may hold.
FILL = """
import numpy as np
tables = engine.stats()["tables"].values()
batch, count = traffic.batch(4096, items=1), 2 * max(each["cached_rows"] for each in tables)
for start in range(0, count, 4096):
    ids = {name: np.arange(start, start + 4096) % rows for name, rows in traffic.rows.items()}
    run(batch | {name: each.reshape(batch[name].shape) for name, each in ids.items()})
print(f"{sum(each['misses'] for each in engine.stats()['tables'].values()):,} rows read from the file")
"""
PYTORCH = """
import torch
from safetensors.torch import load_file
with torch.device("{device}"):
    model = runpy.run_path(str(folder / "model.py"))["build"]().eval()
model.load_state_dict(load_file(folder / "generated/weights.safetensors"), assign={assign})
run = torch.inference_mode()(lambda batch: model(**{{k: torch.from_numpy(v) for k, v in batch.items()}}))
"""
PLAIN = PYTORCH.format(device="cpu", assign=False)
MAPPED = PYTORCH.format(device="meta", assign=True)


@dataclass(frozen=True)
class Row:
    title: str
    cap: int | None
    done: Outcome
    result: str
    ours: bool = True

    def cells(self) -> list[str]:
        done, cap = self.done, format_bytes(self.cap) if self.cap else "none"
        failure = "killed for lack of memory" if done.out_of_memory else f"failed with status {done.status}"
        return [self.title, cap, format_bytes(done.peak_resident), failure if done.status else self.result]


def _child(code: str, folder: Path, batches: int) -> list[str]:
    return [sys.executable, "-c", TRAFFIC + code, str(RECIPE), str(folder), str(batches)]


def serve(title: str, opening: str, folder: Path, cap: int | None, batches: int) -> Row:
    """Ready counts from the start of the process to its first answer."""
    started = time.time()
    if (done := run_capped(_child(opening + SERVE, folder, batches), cap)).status:
        return Row(title, cap, done, "")
    figures = json.loads(done.stdout)
    latency = f", then {figures['median_ms']:.2f} ms for 256 rows" * bool(batches)
    return Row(title, cap, done, f"ready in {figures['ready'] - started:.2f} s{latency}")


def compile_model(folder: Path, options: argparse.Namespace) -> Iterator[Row]:
    recipe = make_model(folder, options.size)
    evict(folder)
    command = [sys.executable, "-m", "tensorsmith", "compile", str(recipe), f"--out={folder / 'artifact'}"]
    with tempfile.TemporaryDirectory(dir=folder) as cache:
        before = os.times()
        done = run_capped(command, options.compile_cap, os.environ | {"TENSORSMITH_CACHE": cache})
        busy = sum(os.times()[2:4]) - sum(before[2:4])
        written = (format_bytes(folder_bytes(each)) for each in (folder / "artifact", Path(cache)))
        result = "{:.0f} s, {:.0f} s of CPU; {} in the artifact, {} in the cache"
        yield Row("Compile", options.compile_cap, done, result.format(done.seconds, busy, *written))


def serve_ours(folder: Path, options: argparse.Namespace) -> Iterator[Row]:
    evict(folder)
    yield serve("Serve, from a cold page cache", OURS, folder, options.serve_cap, options.batches)
    # A capped process evicts part of what it has read, so one without a cap warms the cache.
    serve("", OURS, folder, None, 0)
    yield serve("Serve, from a warm page cache", OURS, folder, options.serve_cap, options.batches)


def fill_caches(folder: Path, options: argparse.Namespace) -> Iterator[Row]:
    evict(folder)
    done = run_capped(_child(OURS + FILL, folder, 0), options.serve_cap)
    yield Row("Serve, until every cache is full", options.serve_cap, done, done.stdout.strip())


def serve_pytorch(folder: Path, options: argparse.Namespace) -> Iterator[Row]:
    peers = {"PyTorch, built and loaded": PLAIN, "PyTorch, mapped": MAPPED}
    # Without a cap, the plain way could exhaust the machine.
    for title, opening in peers.items() if options.serve_cap else ():
        evict(folder)
        yield replace(serve(title, opening, folder, options.serve_cap, options.batches // 20), ours=False)


STEPS = {"compile": compile_model, "serve": serve_ours, "fill": fill_caches, "pytorch": serve_pytorch}


def measure(folder: Path, options: argparse.Namespace) -> bool:
    if reason := why_no_cap():
        print(f"{reason} These figures are without a cap.", file=sys.stderr)
        options.compile_cap = options.serve_cap = None
    rows: list[Row] = []
    for row in (
        row for name, step in STEPS.items() if name in options.steps for row in step(folder, options)
    ):
        rows.append(row)
        if failed := row.ours and row.done.status != 0:
            break
    print_table(["Step", "Cap", "Peak resident", "Result"], [row.cells() for row in rows])
    return not (rows and failed)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--size", type=size, default="16GiB", help="the disk needs twice this; default 16GiB")
    parser.add_argument("--compile-cap", type=size, default="3GiB")
    parser.add_argument("--serve-cap", type=size, default="1GiB")
    parser.add_argument("--batches", type=int, default=400, help="PyTorch runs a twentieth of them")
    parser.add_argument("--folder", type=Path, help="keeps model.py, generated/ and artifact/ there")
    parser.add_argument("--steps", nargs="+", choices=STEPS, default=STEPS, help="default all")
    options = parser.parse_args()
    if "compile" not in options.steps and not (options.folder and (options.folder / "artifact").is_dir()):
        parser.error("Without the step compile, give the --folder of an earlier run.")
    if options.folder:
        return not measure(options.folder.absolute(), options)
    # Not the system's temporary folder, which may be memory.
    Path("build").mkdir(exist_ok=True)
    with tempfile.TemporaryDirectory(dir="build") as name:
        return not measure(Path(name).absolute(), options)


if __name__ == "__main__":
    sys.exit(main())
