"""Compile time and peak memory as the tables grow tenfold, each compile in a new process with an empty cache."""

from __future__ import annotations

import argparse
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.bag_model import write_recipe
from benchmarks.harness import print_table

COMPILE = (
    "import sys, tensorsmith; from tensorsmith.runtime.timing import peak_memory; "
    "tensorsmith.compile(sys.argv[1], sys.argv[2]); print(peak_memory())"
)


def compile_once(rows: int) -> tuple[int, float, int]:
    """The bytes of weights, the seconds taken and the peak memory."""
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        write_recipe(folder, rows)
        command = [sys.executable, "-c", COMPILE, str(folder / "recipe.yaml"), str(folder / "artifact")]
        environment = os.environ | {"TENSORSMITH_CACHE": str(folder / "cache")}
        started = time.perf_counter()
        peak = subprocess.check_output(command, env=environment)
        return (folder / "weights.safetensors").stat().st_size, time.perf_counter() - started, int(peak)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=500_000, help="in each of the four smaller tables")
    rows = parser.parse_args().rows
    small, large = compile_once(rows), compile_once(10 * rows)
    table = [
        [f"{count:,}", f"{weights / 2**20:,.0f}", f"{seconds:.1f}", f"{peak / 2**20:,.0f}"]
        for count, (weights, seconds, peak) in ((rows, small), (10 * rows, large))
    ]
    table.append(["growth", *(f"{after / before:.1f}x" for before, after in zip(small, large, strict=True))])
    print_table(["Rows a table", "Weights, MiB", "Compile, s", "Peak memory, MiB"], table)


if __name__ == "__main__":
    main()
