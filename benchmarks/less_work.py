"""Each pass that does less work, on and off: DistilBERT on padded batches, and the ranker on one user's candidates.

Run `recipes/ranker/train.py` first.
"""

from __future__ import annotations

import argparse
import shutil
import tempfile
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import numpy as np
import yaml
from transformers import AutoTokenizer

import tensorsmith
from benchmarks.harness import THREADS, print_table, race
from tensorsmith.artifact import MANIFEST
from tensorsmith.artifact.manifest import read_manifest
from tensorsmith.signature import Batch

RECIPES = Path(__file__).parent.parent / "recipes"
ENCODER = {
    "Neither": {"skip_padding": False, "skip_unread": False},
    "skip_unread": {"skip_padding": False},
    "skip_padding": {"skip_unread": False},
    "Both": {},
}
RANKER: dict[str, dict[str, Any]] = {"Off": {}, "share_inputs": {"share_inputs": ["user", "history"]}}
BATCH, TIMED_BATCHES, CANDIDATES = 16, 8, 256


def compiled(recipe: str, variants: Mapping[str, Mapping[str, Any]], folder: Path) -> dict[str, Path]:
    """The recipe with each variant's keys under `passes`. An artifact that is already there is kept."""
    artifacts = {name: folder / f"{recipe}-{name}" for name in variants}
    for name, artifact in artifacts.items():
        if not (artifact / MANIFEST).exists():
            path = shutil.copytree(RECIPES / recipe, folder / recipe, dirs_exist_ok=True) / "recipe.yaml"
            sections = yaml.safe_load(path.read_text())
            sections["passes"] |= variants[name]
            path.write_text(yaml.safe_dump(sections, sort_keys=False))
            tensorsmith.compile(path, artifact)
    return artifacts


def sentences(path: Path, model: str) -> dict[str, list[Batch]]:
    tokenizer = AutoTokenizer.from_pretrained(model)
    texts = [line.rsplit("\t", 1)[0] for line in path.read_text().splitlines()]

    def batches(size: int, count: int) -> list[Batch]:
        parts = (texts[at : at + size] for at in range(0, size * count, size))
        encoded = (tokenizer(part, padding=True, return_tensors="np") for part in parts)
        return [{name: each[name] for name in ("input_ids", "attention_mask")} for each in encoded]

    padded = batches(BATCH, TIMED_BATCHES)
    masks = np.concatenate([batch["attention_mask"].ravel() for batch in padded])
    full = [batch | {"attention_mask": np.ones_like(batch["attention_mask"])} for batch in padded[:2]]
    return {
        f"Batches of {BATCH}, {1 - masks.mean():.0%} padding": padded,
        f"Batches of {BATCH}, no padding": full,
        "One sentence": batches(1, BATCH),
    }


def candidates(artifact: Path) -> dict[str, list[Batch]]:
    """Held-out ratings give the films, and some of them the users."""
    signature, random = read_manifest(artifact).signature, np.random.default_rng(0)
    held_out = dict(np.load(RECIPES / "ranker" / "generated" / "held_out.npz"))
    count = len(held_out.pop("label"))

    def batch(rows: int, users: int) -> Batch:
        owners = np.repeat(random.integers(0, count, users), rows // users)
        shared = {name: held_out[name][owners] for name in RANKER["share_inputs"]["share_inputs"]}
        return signature.take_rows(held_out, random.integers(0, count, rows)) | shared

    sizes = {
        f"{CANDIDATES} candidates, one user": (CANDIDATES, 1),
        f"{CANDIDATES} candidates, 8 users": (CANDIDATES, 8),
        f"{CANDIDATES} rows, each another user": (CANDIDATES, CANDIDATES),
        "One row": (1, 1),
    }
    return {name: [batch(*size) for _ in range(300)] for name, size in sizes.items()}


def compare(artifacts: Mapping[str, Path], loads: Mapping[str, Sequence[Batch]], rounds: int) -> None:
    """In milliseconds, and as a gain over the first engine, whose answers the others' are compared with."""
    rows = []
    with ExitStack() as stack:
        runs = {
            name: stack.enter_context(tensorsmith.load(path, threads=THREADS)).run
            for name, path in artifacts.items()
        }
        for load, batches in loads.items():
            times = list(race(runs, batches, rounds).values())
            first, *others = (next(iter(run(batches[0]).values())) for run in runs.values())
            difference = max(np.abs(each - first).max() for each in others)
            rows.append([load, *(f"{ms:.3g} ({times[0] / ms:.2f})" for ms in times), f"{difference:.2g}"])
    print_table(["Work", *artifacts, "Largest difference"], rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sentences", type=Path, help="text<TAB>label, such as SST-2's development split")
    parser.add_argument("--artifacts", type=Path, help="a folder that keeps the engines for later runs")
    parser.add_argument("--rounds", type=int, default=3, help="0 only compiles")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        folder = arguments.artifacts or Path(name)
        rankers, encoders = compiled("ranker", RANKER, folder), compiled("distilbert", ENCODER, folder)
        if arguments.rounds:
            model = read_manifest(encoders["Both"]).recipe["model"]["hf"]
            compare(encoders, sentences(arguments.sentences, model), arguments.rounds)
            compare(rankers, candidates(rankers["Off"]), arguments.rounds)


if __name__ == "__main__":
    main()
