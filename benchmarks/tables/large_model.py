"""The model and the traffic of `recipes/large-tables`, without PyTorch."""

from __future__ import annotations

import runpy
import subprocess
import sys
from pathlib import Path
from typing import Any

RECIPE = Path(__file__).resolve().parents[2] / "recipes/large-tables"


def make_model(folder: Path, size: int | str, *options: str) -> Path:
    """Writes `folder/generated/` with `make.py`, which takes `options`, and returns the recipe in it."""
    command = [
        sys.executable,
        str(RECIPE / "make.py"),
        f"--size={size}",
        f"--folder={folder}",
        "--no-compile",
    ]
    subprocess.run([*command, *options], check=True)
    return folder / "generated/recipe.yaml"


def traffic(folder: Path, seed: int = 2) -> Any:
    """The `Traffic` of the model in `folder`. Seeds 0 and 1 would repeat its log and its validation data."""
    return runpy.run_path(str(RECIPE / "traffic.py"))["Traffic"].of(folder / "generated", seed)
