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
run = tensorsmith.load(folder / "artifact").run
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


def row(title: str, cap: int | None, done: Outcome, time_taken: str) -> list[str]:
    if done.status:
        time_taken = (
            "killed for lack of memory" if done.out_of_memory else f"failed with status {done.status}"
        )
    return [title, format_bytes(cap) if cap else "none", format_bytes(done.peak_resident), time_taken]


def serve(title: str, opening: str, folder: Path, cap: int | None, batches: int) -> list[str]:
    """Ready counts from the start of the process to its first answer."""
    command = [sys.executable, "-c", TRAFFIC + opening + SERVE, str(RECIPE), str(folder), str(batches)]
    started = time.time()
    if (done := run_capped(command, cap)).status:
        return row(title, cap, done, "")
    figures = json.loads(done.stdout)
    latency = f", then {figures['median_ms']:.2f} ms for 256 rows" * bool(batches)
    return row(title, cap, done, f"ready in {figures['ready'] - started:.2f} s{latency}")


def measure(folder: Path, options: argparse.Namespace) -> bool:
    compiling, serving = options.compile_cap, options.serve_cap
    if reason := why_no_cap():
        print(f"{reason} These figures are without a cap.", file=sys.stderr)
        compiling = serving = None
    recipe = make_model(folder, options.size)
    evict(folder)
    with tempfile.TemporaryDirectory(dir=folder) as cache:
        command = [
            sys.executable,
            "-m",
            "tensorsmith",
            "compile",
            str(recipe),
            f"--out={folder / 'artifact'}",
        ]
        done = run_capped(command, compiling, os.environ | {"TENSORSMITH_CACHE": cache})
        cached = folder_bytes(Path(cache))
    rows = [row("Compile", compiling, done, f"{done.seconds:.0f} s")]
    if not done.status:
        evict(folder)
        rows.append(serve("Serve, from a cold page cache", OURS, folder, serving, options.batches))
        # A capped process evicts part of what it has read, so one without a cap warms the cache.
        serve("", OURS, folder, None, 0)
        rows.append(serve("Serve, from a warm page cache", OURS, folder, serving, options.batches))
    # Without a cap, the plain way could exhaust the machine.
    for title, opening in (
        (("PyTorch, built and loaded", PLAIN), ("PyTorch, mapped", MAPPED)) if serving else ()
    ):
        evict(folder)
        rows.append(serve(title, opening, folder, serving, options.batches // 20))
    print_table(["Step", "Cap", "Peak resident", "Time"], rows)
    artifact = format_bytes(folder_bytes(folder / "artifact"))
    print(
        f"{format_bytes(options.size)} of tables, {artifact} in the artifact, {format_bytes(cached)} in the cache"
    )
    return not done.status


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--size", type=size, default="16GiB", help="the disk needs twice this; default 16GiB")
    parser.add_argument("--compile-cap", type=size, default="3GiB")
    parser.add_argument("--serve-cap", type=size, default="1GiB")
    parser.add_argument("--batches", type=int, default=400, help="PyTorch runs a twentieth of them")
    parser.add_argument("--folder", type=Path, help="keeps model.py, generated/ and artifact/ there")
    options = parser.parse_args()
    if options.folder:
        return not measure(options.folder.absolute(), options)
    # Not the system's temporary folder, which may be memory.
    Path("build").mkdir(exist_ok=True)
    with tempfile.TemporaryDirectory(dir="build") as name:
        return not measure(Path(name).absolute(), options)


if __name__ == "__main__":
    sys.exit(main())
