"""A DLRM-style ranker: how likely is this user to like this film?"""

from __future__ import annotations

import torch
from torch import Tensor, nn

USERS = 671
FILMS = 9066
GENRES = 20
DENSE_FEATURES = 6
WIDTH = 32
NO_FILM = FILMS
"""Fills up a history that is shorter than the others in its batch."""


class Ranker(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.user = nn.Embedding(USERS, WIDTH)
        self.film = nn.Embedding(FILMS, WIDTH)
        self.genres = nn.EmbeddingBag(GENRES, WIDTH, mode="mean")
        self.history = nn.EmbeddingBag(FILMS + 1, WIDTH, mode="mean", padding_idx=NO_FILM)
        self.bottom = nn.Sequential(nn.Linear(DENSE_FEATURES, 64), nn.ReLU(), nn.Linear(64, WIDTH), nn.ReLU())
        self.top = nn.Sequential(
            nn.Linear(5 * WIDTH + 5 * 5, 128),
            nn.ReLU(),
            nn.Dropout(0.2),
            nn.Linear(128, 64),
            nn.ReLU(),
            nn.Linear(64, 1),
        )

    def forward(
        self,
        user: Tensor,
        film: Tensor,
        genres: Tensor,
        genre_offsets: Tensor,
        history: Tensor,
        dense: Tensor,
    ) -> Tensor:
        """One logit for each row. `genres` holds all rows' genres end to end, and `genre_offsets` each row's start."""
        features = [
            self.user(user),
            self.film(film),
            self.genres(genres, genre_offsets),
            self.history(history),
            self.bottom(dense),
        ]
        joined = torch.cat(features, dim=1)
        vectors = joined.unflatten(1, (len(features), WIDTH))
        interactions = (vectors @ vectors.transpose(1, 2)).flatten(1)
        logits: Tensor = self.top(torch.cat([joined, interactions], dim=1))
        return logits.squeeze(1)


def build() -> Ranker:
    return Ranker()
