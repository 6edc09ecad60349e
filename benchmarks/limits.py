"""This machine's limits, of which other figures are given as shares: memory bandwidth and arithmetic. x86-64 only."""

from __future__ import annotations

import os
import subprocess
import tempfile
from dataclasses import dataclass
from pathlib import Path

from benchmarks.harness import THREADS, print_table


@dataclass(frozen=True)
class Limits:
    """Each is the best of several rounds, in a second."""

    near_bytes: float
    """Read again and again from 96 MiB, as a small model's weights are, so that the caches hold a part."""
    far_bytes: float
    int8_products: float
    fp32_products: float


def measure_limits(threads: int = THREADS) -> Limits:
    with tempfile.TemporaryDirectory() as folder:
        program, source = f"{folder}/limits", str(Path(__file__).with_suffix(".cc"))
        flags = ["-std=c++17", "-O2", "-march=native", "-pthread"]
        subprocess.run([os.environ.get("CXX", "c++"), *flags, source, "-o", program], check=True)
        return Limits(*map(float, subprocess.check_output([program, str(threads)]).split()))


def main() -> None:
    rows = [
        [threads, *(f"{rate / 1e9:.0f}" for rate in vars(measure_limits(threads)).values())]
        for threads in dict.fromkeys((1, THREADS))
    ]
    print_table(["Threads", "GB/s over 96 MiB", "GB/s over 1 GiB", "int8 GMAC/s", "fp32 GMAC/s"], rows)


if __name__ == "__main__":
    main()
