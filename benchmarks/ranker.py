"""The MovieLens ranker with mixed table precisions, against PyTorch. Run `recipes/ranker/train.py` first."""

from __future__ import annotations

import json
import runpy
import tempfile
from pathlib import Path

import numpy as np
import torch
from safetensors.torch import load_file

import tensorsmith
from benchmarks.harness import THREADS, print_table, race
from tensorsmith.artifact.manifest import read_manifest

RECIPE = Path(__file__).parent.parent / "recipes" / "ranker"


def main() -> None:
    torch.set_num_threads(THREADS)
    with tempfile.TemporaryDirectory() as name:
        artifact = tensorsmith.compile(RECIPE / "recipe.yaml", Path(name) / "ranker")
        manifest = read_manifest(artifact)
        figures = json.loads((artifact / "validation.json").read_text())["targets"]["cpu"]["figures"][
            "output"
        ]
        model = runpy.run_path(str(RECIPE / "model.py"))["build"]().eval()
        model.load_state_dict(load_file(RECIPE / "generated" / "weights.safetensors"))
        held_out = dict(np.load(RECIPE / "generated" / "held_out.npz"))
        order = np.random.default_rng(0).permutation(len(held_out.pop("label")))

        rows = []
        with tensorsmith.load(artifact, threads=THREADS) as engine, torch.inference_mode():
            for size in (1, 256):
                parts = np.resize(order, (500, size))
                times = race(
                    {
                        "ours": engine.run,
                        "torch": lambda batch: model(**{k: torch.from_numpy(v) for k, v in batch.items()}),
                    },
                    [manifest.signature.take_rows(held_out, part) for part in parts],
                    rounds=7,
                )
                rows.append(
                    [size, *(f"{ms:.3f}" for ms in times.values()), f"{times['torch'] / times['ours']:.2f}"]
                )

    print_table(["Batch", "tensorsmith, ms", "PyTorch, ms", "Times ours"], rows)
    tables = next(log["stored"] for log in manifest.passes if log["name"] == "quantize_tables")
    before, after = (sum(table[key] for table in tables) for key in ("bytes_before", "bytes_after"))
    print(f"Tables: {before:,} bytes to {after:,}, {before / after:.2f} times smaller")
    low, high = figures["metric_drop"]["interval"]
    print(
        f"AUC: {figures['source_auc']['value']:.5f} in PyTorch, {figures['auc']['value']:.5f} here; "
        f"the drop is {figures['metric_drop']['value']:.5f} (95%: {low:.5f} to {high:.5f})"
    )


if __name__ == "__main__":
    main()
