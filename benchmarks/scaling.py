"""A compile's time and peak memory as its tables grow eightfold, each in a new process with an empty cache."""

from __future__ import annotations

import argparse
import os
import tempfile
from pathlib import Path

from benchmarks.harness import cold_compile, folder_bytes, print_table
from benchmarks.tables.capped import size
from benchmarks.tables.large_model import make_model

GROWTH = 8
MIB = 2**20


def compile_once(tables: int, precision: str) -> list[float]:
    """MiB of tables and of the artifact, seconds of CPU, and MiB of memory at the peak."""
    # Not the system's temporary folder, which may be memory.
    Path("build").mkdir(exist_ok=True)
    with tempfile.TemporaryDirectory(dir="build") as name:
        artifact = Path(name) / "artifact"
        recipe = make_model(Path(name), tables, f"--precision={precision}")
        before = sum(os.times()[2:4])
        _, peak = cold_compile(recipe, artifact)
        return [tables / MIB, folder_bytes(artifact) / MIB, sum(os.times()[2:4]) - before, peak / MIB]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--size", type=size, default="256MiB", help="of the smaller model; default 256MiB")
    parser.add_argument("--precision", default="by_use", help="of the tables; default by_use")
    options = parser.parse_args()
    small, large = (compile_once(each * options.size, options.precision) for each in (1, GROWTH))
    rows = [[f"{figure:,.0f}" for figure in each] for each in (small, large)]
    rows.append([f"{after / before:.1f} times" for before, after in zip(small, large, strict=True)])
    print_table(["Tables in fp32, MiB", "Artifact, MiB", "Compile, s of CPU", "Peak memory, MiB"], rows)


if __name__ == "__main__":
    main()
