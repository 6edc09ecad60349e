"""The MovieLens ranker's two recipes against PyTorch. Run `recipes/ranker/train.py` first."""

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
from tensorsmith.artifact import TABLE_SUFFIX
from tensorsmith.artifact.manifest import read_manifest

RECIPE = Path(__file__).parent.parent / "recipes" / "ranker"


def main() -> None:
    torch.set_num_threads(THREADS)
    with tempfile.TemporaryDirectory() as name:
        artifact = tensorsmith.compile(RECIPE / "recipe.yaml", Path(name) / "ranker")
        by_use = tensorsmith.compile(RECIPE / "by-use.yaml", Path(name) / "by-use")
        manifest = read_manifest(artifact)
        accounts = [["recipe.yaml", *_size_and_auc(artifact)], ["by-use.yaml", *_size_and_auc(by_use)]]
        model = runpy.run_path(str(RECIPE / "model.py"))["build"]().eval()
        model.load_state_dict(load_file(RECIPE / "generated" / "weights.safetensors"))
        held_out = dict(np.load(RECIPE / "generated" / "held_out.npz"))
        order = np.random.default_rng(0).permutation(len(held_out.pop("label")))

        rows = []
        with (
            tensorsmith.load(artifact, threads=THREADS) as engine,
            tensorsmith.load(by_use, threads=THREADS) as mixed,
            torch.inference_mode(),
        ):
            for size in (1, 256):
                parts = np.resize(order, (500, size))
                times = race(
                    {
                        "ours": engine.run,
                        "by_use": mixed.run,
                        "torch": lambda batch: model(**{k: torch.from_numpy(v) for k, v in batch.items()}),
                    },
                    [manifest.signature.take_rows(held_out, part) for part in parts],
                    rounds=7,
                )
                rows.append(
                    [size, *(f"{ms:.3f}" for ms in times.values()), f"{times['torch'] / times['ours']:.2f}"]
                )

    print_table(["Batch", "tensorsmith, ms", "With by_use, ms", "PyTorch, ms", "Times ours"], rows)
    header = ["Recipe", "Tables, bytes", "Times smaller", "AUC in PyTorch", "AUC", "Drop", "95% interval"]
    print_table(header, accounts)


def _size_and_auc(artifact: Path) -> list[str]:
    """A table with a file of its own counts as that whole file."""
    manifest = read_manifest(artifact)
    tables = next(log["stored"] for log in manifest.passes if log["name"] == "quantize_tables")
    before, after = (sum(table[key] for table in tables) for key in ("bytes_before", "bytes_after"))
    after = sum(path.stat().st_size for path in artifact.glob(f"cpu/*{TABLE_SUFFIX}")) or after
    figures = json.loads((artifact / "validation.json").read_text())["targets"]["cpu"]["figures"]["output"]
    return [
        f"{after:,}",
        f"{before / after:.2f}",
        *(f"{figures[name]['value']:.5f}" for name in ("source_auc", "auc", "metric_drop")),
        "{:.5f} to {:.5f}".format(*figures["metric_drop"]["interval"]),
    ]


if __name__ == "__main__":
    main()
