"""The ranker under `auto`, against its hand-written recipe. Run `recipes/ranker/train.py` first."""

from __future__ import annotations

import argparse
import json
from contextlib import ExitStack
from pathlib import Path

import numpy as np

import tensorsmith
from benchmarks.auto import RECIPES, search
from benchmarks.harness import THREADS, print_table, race
from tensorsmith.artifact import VALIDATION
from tensorsmith.artifact.manifest import read_manifest

RANKER = RECIPES / "ranker"
BATCHES = (1, 256)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, required=True, help="the artifact")
    parser.add_argument("--by-hand", type=Path, help="recipe.yaml's artifact, if it is compiled already")
    parser.add_argument("--reuse", action="store_true", help="time the artifact that is in --out")
    options = parser.parse_args()
    beside = options.out.with_name(f"{options.out.name}.by-hand")
    artifacts = {
        "auto.yaml": options.out if options.reuse else search(RANKER / "auto.yaml", options.out),
        "recipe.yaml": options.by_hand or tensorsmith.compile(RANKER / "recipe.yaml", beside),
    }
    held_out = dict(np.load(RANKER / "generated" / "held_out.npz"))
    order = np.random.default_rng(0).permutation(len(held_out.pop("label")))
    signature = read_manifest(options.out).signature
    with ExitStack() as stack:
        runs = {
            n: stack.enter_context(tensorsmith.load(each, threads=THREADS)).run
            for n, each in artifacts.items()
        }
        times = [
            race(
                runs,
                [signature.take_rows(held_out, part) for part in np.resize(order, (300, size))],
                rounds=9,
            )
            for size in BATCHES
        ]
    rows = []
    for name, artifact in artifacts.items():
        drop = json.loads((artifact / VALIDATION).read_text())["targets"]["cpu"]["figures"]["output"][
            "metric_drop"
        ]
        size = read_manifest(artifact).target_bytes("cpu")
        rows.append([name, f"{size:,}", f"{drop['value']:.5f}", *(f"{each[name]:.4f}" for each in times)])
    print_table(["Recipe", "Bytes", "AUC drop", *(f"ms at batch {size}" for size in BATCHES)], rows)


if __name__ == "__main__":
    main()
