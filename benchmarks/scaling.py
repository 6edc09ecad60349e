"""Compile time and peak memory as the tables grow tenfold, each compile in a new process with an empty cache."""

from __future__ import annotations

import argparse
import tempfile
from pathlib import Path

from benchmarks.bag_model import write_recipe
from benchmarks.harness import cold_compile, print_table


def compile_once(rows: int) -> tuple[int, float, int]:
    """The bytes of weights, the seconds taken and the peak memory."""
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        write_recipe(folder, rows)
        return (folder / "weights.safetensors").stat().st_size, *cold_compile(folder / "recipe.yaml")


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
