"""How long a user waits for `compile --help`, and for `make demo` once installed, from training on."""

from __future__ import annotations

import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.harness import print_table

ROOT = Path(__file__).parent.parent


def seconds(*command: str, **variables: str) -> float:
    started = time.perf_counter()
    subprocess.run(command, cwd=ROOT, env=os.environ | variables, check=True, capture_output=True)
    return time.perf_counter() - started


def main() -> None:
    seconds("make", ".venv/demo-installed")
    bare = statistics.median(seconds(sys.executable, "-c", "pass") for _ in range(11))
    helped = statistics.median(seconds(".venv/bin/compile", "--help") for _ in range(11))
    training = seconds(".venv/bin/python", "recipes/ranker/train.py")
    with tempfile.TemporaryDirectory() as cache:
        demo = seconds("make", "demo", "--what-if=recipes/ranker/train.py", TENSORSMITH_CACHE=cache)
    times = {
        "python -c pass": bare,
        "compile --help": helped,
        "train.py": training,
        "make demo, empty cache": demo,
    }
    print_table(["Command", "Seconds"], [[name, f"{value:.2f}"] for name, value in times.items()])


if __name__ == "__main__":
    main()
