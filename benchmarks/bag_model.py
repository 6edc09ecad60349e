"""Four tables, a bag from each and a small MLP: the model of the bag and scaling benchmarks."""

from __future__ import annotations

import shutil
from pathlib import Path

import torch
from safetensors.torch import save_file
from torch import Tensor, nn

TABLES = 4
WIDTH = 64
BAGS = 512
BAG_SIZE = 20


class Bags(nn.Module):
    def __init__(self, rows: int) -> None:
        super().__init__()
        self.tables = nn.ModuleList(nn.EmbeddingBag(rows, WIDTH, mode="sum") for _ in range(TABLES))
        self.mlp = nn.Sequential(nn.Linear(TABLES * WIDTH, 64), nn.ReLU(), nn.Linear(64, 1))

    def forward(self, a: Tensor, b: Tensor, c: Tensor, d: Tensor) -> Tensor:
        pooled = [table(ids) for table, ids in zip(self.tables, (a, b, c, d), strict=True)]
        scores: Tensor = self.mlp(torch.cat(pooled, dim=1))
        return scores


def write_recipe(folder: Path, rows: int) -> Bags:
    """Saves a seeded model and `recipe.yaml`, which asks for int8 tables and leaves the MLP in float32."""
    torch.manual_seed(0)
    model = Bags(rows).eval()
    save_file(model.state_dict(), folder / "weights.safetensors")
    shutil.copy(__file__, folder / "bag_model.py")
    (folder / "model.py").write_text(f"from bag_model import Bags\n\ndef build():\n    return Bags({rows})\n")
    inputs = ", ".join(f"{name}: {{dtype: int64, shape: [batch, items]}}" for name in "abcd")
    (folder / "recipe.yaml").write_text(
        "name: bags\n"
        "model: {torch: model.py:build, weights: weights.safetensors}\n"
        f"inputs: {{{inputs}}}\n"
        f"axes: {{batch: {{opt: {BAGS}}}, items: {{opt: {BAG_SIZE}}}}}\n"
        "passes: {quantize_tables: {default: int8}}\n"
    )
    return model
