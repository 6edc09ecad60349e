"""Searches SmolLM2 on the first half of a text, and measures KL on the second."""

from __future__ import annotations

import argparse
from pathlib import Path

import numpy as np
import yaml
from transformers import AutoTokenizer

import tensorsmith
from benchmarks.auto import RECIPES, search
from benchmarks.language.divergence import compare, cut_windows

WINDOW = 512
VALIDATION_WINDOWS = 6
UNSEEN_WINDOWS = 8


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path, help="such as WikiText-2")
    parser.add_argument("--out", type=Path, required=True, help="the artifact")
    parser.add_argument("--truest", metavar="SIZE", help="the truest plan within this size, such as 103.7MB")
    parser.add_argument("--windows", type=int, default=32, help=f"of calibration, with {WINDOW} tokens each")
    options = parser.parse_args()
    recipe = yaml.safe_load((RECIPES / "smollm2" / "auto.yaml").read_text())
    model = recipe["model"]["hf"]

    text = options.text.read_text(encoding="utf-8")
    tokens = AutoTokenizer.from_pretrained(model)(text, add_special_tokens=False, verbose=False).input_ids
    windows = np.array(tokens[: len(tokens) // 2 // WINDOW * WINDOW]).reshape(-1, WINDOW)
    windows = np.random.default_rng(0).permutation(windows)
    # They stay beside the artifact, whose own recipe names them.
    folder = options.out.with_name(f"{options.out.name}.data")
    folder.mkdir(parents=True, exist_ok=True)
    np.savez(folder / "validation.npz", input_ids=windows[:VALIDATION_WINDOWS])
    np.savez(folder / "calibration.npz", input_ids=windows[VALIDATION_WINDOWS:][: options.windows])
    recipe["data"] = {name: f"{name}.npz" for name in ("calibration", "validation")}
    if options.truest:
        recipe["name"] = "smollm2-truest"
        recipe["passes"]["auto"] = {"goal": "truest", "max_size": options.truest}
    (folder / "recipe.yaml").write_text(yaml.safe_dump(recipe))

    with tensorsmith.load(search(folder / "recipe.yaml", options.out)) as engine:
        unseen = cut_windows(model, options.text, UNSEEN_WINDOWS, WINDOW)
        for name, found in compare(model, {"tensorsmith": engine.logits}, unseen).items():
            print(f"Unseen text, {name}: {found}")


if __name__ == "__main__":
    main()
