"""Serves Zipf 1.2 traffic with an eighth of the tables resident, against all resident and against a mapped file.

python -m benchmarks.tables.tiers [--size 1GiB] [--folder DIR]
"""

from __future__ import annotations

import argparse
import ctypes
import json
import mmap
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import yaml

from benchmarks.harness import THREADS, cold_compile, print_table
from benchmarks.tables.capped import evict, run_capped, size, why_no_cap
from benchmarks.tables.large_model import make_model, traffic
from tensorsmith.artifact.manifest import read_manifest
from tensorsmith.runtime.executors.cpu import CpuExecutor
from tensorsmith.runtime.numa.mapped import private_mappings
from tensorsmith.runtime.numa.policy import LIBC, check

MIB = 2**20
BEYOND_BUDGET = 128 * MIB
"""What a cap leaves for the interpreter, ONNX Runtime and the page cache."""
WARM_SECONDS = 0.5
"""As a share of the timed seconds."""
ENGINES = {
    "resident": "All resident, on huge pages",
    "tiered": "An eighth resident",
    "mapped": "Mapped file",
    "random": "Mapped file with MADV_RANDOM",
}


@contextmanager
def artifacts(folder: Path | None, total: int) -> Iterator[Path]:
    """A folder with the model, and its artifacts `tiered` and `plain`. One that has them already is used as it is."""
    with TemporaryDirectory(dir=".") as name:
        folder = (folder or Path(name)).resolve()
        if not (folder / "plain").exists():
            recipe = make_model(folder, total, f"--memory={total // 8}")
            cold_compile(recipe, folder / "tiered")
            plain = recipe.with_name("plain.yaml")
            plain.write_text(
                yaml.safe_dump(yaml.safe_load(recipe.read_text()) | {"passes": {}}, sort_keys=False)
            )
            cold_compile(plain, folder / "plain")
        yield folder


def open_engine(folder: Path, kind: str) -> CpuExecutor:
    artifact = folder / ("tiered" if kind == "tiered" else "plain")
    record = read_manifest(artifact).targets["cpu"]
    # Tables that a record does not list stay where ONNX Runtime has mapped them.
    engine = CpuExecutor(artifact, record if kind == "resident" else replace(record, tables=[]), THREADS)
    for mapping in private_mappings() if kind == "random" else ():
        if mapping.path.startswith(str(artifact)):
            check(
                LIBC.madvise(
                    ctypes.c_void_p(mapping.address), ctypes.c_size_t(mapping.length), mmap.MADV_RANDOM
                )
            )
    return engine


def serve(folder: Path, kind: str, rows: int, seconds: float) -> dict[str, Any]:
    """No batch is run twice, since its cold rows would be warm the second time."""
    engine, source = open_engine(folder, kind), traffic(folder)

    def run_for(seconds: float) -> list[float]:
        times, end = [], time.perf_counter() + seconds
        while time.perf_counter() < end:
            for batch in [source.batch(rows) for _ in range(20)]:
                started = time.perf_counter()
                engine.run(batch)
                times.append(1000 * (time.perf_counter() - started))
                if started > end:
                    break
        return times

    def counts() -> np.ndarray[Any, Any]:
        tables = engine.stats().get("tables", {}).values()
        io = dict(line.split(": ") for line in Path("/proc/self/io").read_text().splitlines())
        return np.array(
            [*(sum(each[key] for each in tables) for key in ("hits", "misses")), int(io["read_bytes"])]
        )

    run_for(WARM_SECONDS * seconds)
    before, times = counts(), run_for(seconds)
    hits, misses, read = (counts() - before).tolist()
    p50, p99 = np.percentile(times, [50, 99]).tolist()
    hit_rate = f"{hits / (hits + misses):.1%}" if hits else ""
    return {"p50": p50, "p99": p99, "runs": len(times), "hit_rate": hit_rate, "read": read / len(times)}


def compare(folder: Path, kinds: list[str], rows: int, seconds: float, cap: int | None) -> None:
    """Each in a process of its own. The first of `kinds` is the yardstick."""
    found = {}
    for kind in kinds:
        if cap:
            evict(folder)
        else:
            _read_through(folder / ("tiered" if kind == "tiered" else "plain"))
        options = [f"--folder={folder}", f"--serve={kind}", f"--rows={rows}", f"--seconds={seconds}"]
        done = run_capped([sys.executable, "-m", "benchmarks.tables.tiers", *options], cap)
        if done.status:
            raise SystemExit(f"{kind} ended with status {done.status}; out of memory: {done.out_of_memory}")
        found[kind] = json.loads(done.stdout)
    print(
        f"\nBatches of {rows}, "
        + (f"under a cap of {cap // MIB} MiB" if cap else "with the files in the page cache")
    )
    first = found[kinds[0]]
    print_table(
        [
            "Engine",
            "p50, ms",
            "Times the first",
            "p99, ms",
            "Times the first",
            "Hits",
            "KiB from disk",
            "Batches",
        ],
        [
            [
                ENGINES[kind],
                *(
                    text
                    for key in ("p50", "p99")
                    for text in (f"{each[key]:.3f}", f"{each[key] / first[key]:.2f}")
                ),
                each["hit_rate"],
                f"{each['read'] / 1024:.0f}",
                each["runs"],
            ]
            for kind, each in found.items()
        ],
    )


def _read_through(artifact: Path) -> None:
    for path in (artifact / "cpu").iterdir():
        with path.open("rb") as file:
            while file.read(8 * MIB):
                pass


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument(
        "--size", type=size, default="1GiB", help="of the tables; more would not go on huge pages"
    )
    parser.add_argument("--folder", type=Path, help="keeps the model and its artifacts for another run")
    parser.add_argument("--rows", type=int, default=256, help="in a batch, each with 22 ids")
    parser.add_argument("--seconds", type=float, default=10, help="for each engine")
    parser.add_argument("--serve", choices=ENGINES, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.serve:
        print(json.dumps(serve(options.folder, options.serve, options.rows, options.seconds)))
        return
    with artifacts(options.folder, options.size) as folder:
        compare(folder, ["resident", "tiered"], options.rows, options.seconds, None)
        if reason := why_no_cap():
            raise SystemExit(reason)
        cap = options.size // 8 + BEYOND_BUDGET
        compare(folder, ["tiered", "mapped", "random"], options.rows, options.seconds, cap)


if __name__ == "__main__":
    main()
