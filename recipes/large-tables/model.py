"""A ranker that is nearly all embedding tables, of the size that `make.py` was given."""

from __future__ import annotations

import json
from pathlib import Path

import torch
from torch import Tensor, nn

DENSE_FEATURES = 8
HIDDEN = 64


class Ranker(nn.Module):
    def __init__(self, user: int, item: int, history: int, dim: int) -> None:
        super().__init__()
        self.user = nn.Embedding(user, dim)
        self.item = nn.Embedding(item, dim)
        self.history = nn.EmbeddingBag(history, dim, mode="mean")
        self.hidden = nn.Linear(3 * dim + DENSE_FEATURES, HIDDEN)
        self.score = nn.Linear(HIDDEN, 1)

    def forward(self, user: Tensor, item: Tensor, history: Tensor, dense: Tensor) -> Tensor:
        joined = torch.cat([self.user(user), self.item(item), self.history(history), dense], dim=1)
        logits: Tensor = self.score(self.hidden(joined).relu())
        return logits.squeeze(1)


def build() -> Ranker:
    sizes = json.loads((Path(__file__).parent / "generated/sizes.json").read_text())
    return Ranker(**sizes["rows"], dim=sizes["dim"])
