"""Sends a million requests whose popular rows drift, and watches memory, the hit rate and the answers.

python -m benchmarks.tables.drift [--size 1GiB] [--folder DIR]
"""

from __future__ import annotations

import argparse
import hashlib
import mmap
from pathlib import Path

import tensorsmith
from benchmarks.harness import print_table
from benchmarks.tables.capped import size
from benchmarks.tables.large_model import traffic
from benchmarks.tables.tiers import MIB, artifacts

BATCH, PARTS = 250, 10


def resident() -> float:
    return int(Path("/proc/self/statm").read_text().split()[1]) * mmap.PAGESIZE / MIB


def replay(folder: Path, artifact: str, requests: int) -> tuple[list[str], list[list[str]]]:
    """For each part of the run, a hash of its answers and its figures. Popularity turns over once in all."""
    source, hashes, figures = traffic(folder), [], []
    batches, before = max(1, requests // BATCH // PARTS), [0, 0, 0]
    with tensorsmith.load(folder / artifact) as engine:
        for part in range(PARTS):
            answers = hashlib.sha256()
            for number in range(batches):
                batch = source.batch(BATCH, drift=(part + number / batches) / PARTS)
                answers.update(engine.run(batch)["output"].tobytes())
            hashes.append(answers.hexdigest())
            tables = engine.stats().get("tables", {}).values()
            now = [sum(each[key] for each in tables) for key in ("hits", "misses", "evictions")]
            hits, misses, evictions = (new - old for new, old in zip(now, before, strict=True))
            before, served = now, (part + 1) * batches * BATCH
            figures.append(
                [f"{served:,}", f"{resident():.1f}", f"{hits / max(1, hits + misses):.1%}", f"{evictions:,}"]
            )
    return hashes, figures


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument(
        "--size", type=size, default="1GiB", help="of the tables, of which an eighth is resident"
    )
    parser.add_argument("--folder", type=Path, help="keeps the model and its artifacts for another run")
    parser.add_argument("--requests", type=int, default=1_000_000, help="each has 22 ids")
    options = parser.parse_args()
    with artifacts(options.folder, options.size) as folder:
        found, figures = replay(folder, "tiered", options.requests)
        expected, _ = replay(folder, "plain", options.requests)
    print_table(
        ["Requests", "Resident MiB", "Hits", "Evictions", "Same bits as all resident"],
        [[*row, "yes" if a == b else "NO"] for row, a, b in zip(figures, found, expected, strict=True)],
    )
    if found != expected:
        raise SystemExit("The tiered engine's answers differ from the resident engine's.")


if __name__ == "__main__":
    main()
