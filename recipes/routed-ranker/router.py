"""Chooses one of the ranker's heads for each rating, from its dense features."""

from __future__ import annotations

from torch import Tensor, nn

DENSE_FEATURES = 6
HEADS = 4


class Router(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(DENSE_FEATURES, 16), nn.LeakyReLU(0.1), nn.Linear(16, HEADS))

    def forward(self, dense: Tensor) -> Tensor:
        logits: Tensor = self.layers(dense)
        return logits


def build() -> Router:
    return Router()
