"""Requests for the model: ids that are skewed, scattered over their table, used in groups, and able to drift."""

from __future__ import annotations

import json
import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

Ids = NDArray[np.int64]

SKEW = 1.2
"""The row of popularity rank r is asked for in proportion to r ** -SKEW."""
CLUSTER = 16
"""Rows that tend to be asked for together."""
RUN = 5
"""Consecutive ids of a bag that come from one cluster."""
DENSE_FEATURES = 8
GOLDEN = (math.sqrt(5) - 1) / 2


class Traffic:
    """Batches for tables of `rows` rows each. Which rows are popular does not depend on `seed`."""

    def __init__(self, rows: Mapping[str, int], seed: int) -> None:
        self.rows = dict(rows)
        self._random = np.random.default_rng(seed)

    @classmethod
    def of(cls, generated: Path, seed: int) -> Traffic:
        """For the model that `make.py` wrote to a folder. Its log has seed 0, and its validation data seed 1."""
        return cls(json.loads((generated / "sizes.json").read_text())["rows"], seed)

    def batch(self, size: int, items: int = 20, drift: float = 0.0) -> dict[str, NDArray[Any]]:
        """`drift` is how often popularity has turned over: at 0.25, a quarter of the clusters are other rows."""
        return {
            "user": self.ids("user", size, drift),
            "item": self.ids("item", size, drift),
            "history": self.bags("history", size, items, drift),
            "dense": self._random.standard_normal((size, DENSE_FEATURES), np.float32),
        }

    def ids(self, table: str, size: int, drift: float = 0.0) -> Ids:
        return _rows_at(self._ranks(self.rows[table], size), self.rows[table], drift)

    def bags(self, table: str, size: int, items: int, drift: float = 0.0) -> Ids:
        """Runs of ids from a cluster each. Drawing a member by its popularity keeps the overall skew exact."""
        rows, runs = self.rows[table], math.ceil(items / RUN)
        first, stride = _cluster_of(self._ranks(rows, size * runs))
        members = first[:, None] + stride[:, None] * np.arange(CLUSTER)
        shares = np.cumsum(np.where(members <= rows, members**-SKEW, 0), axis=1)
        draws = self._random.random((len(members), RUN)) * shares[:, -1:]
        ranks = np.take_along_axis(members, (draws[:, :, None] > shares[:, None]).sum(axis=2), axis=1)
        return _rows_at(ranks.reshape(size, runs * RUN)[:, :items], rows, drift)

    def _ranks(self, rows: int, count: int) -> Ids:
        ranks = self._random.zipf(SKEW, count)
        while (beyond := ranks > rows).any():
            ranks[beyond] = self._random.zipf(SKEW, int(beyond.sum()))
        return ranks


def _cluster_of(ranks: Ids) -> tuple[Ids, Ids]:
    """The first rank of each rank's cluster, and the distance between its members.

    Ranks form bands that double in length, and a cluster is spread over its whole band, so that sorting
    rows by frequency does not bring it together.
    """
    stride = 1 << (np.frexp((ranks - 1) // CLUSTER + 1)[1].astype(np.int64) - 1)
    band = (stride - 1) * CLUSTER + 1
    return band + (ranks - band) % stride, stride


def _rows_at(ranks: Ids, rows: int, drift: float) -> Ids:
    """Scatters ranks over the table, one to one. Each cluster moves at a moment of its own."""
    step = int(min(rows, 2**62 // rows) * GOLDEN)
    while math.gcd(step, rows) != 1:
        step += 1
    moves = np.floor(drift + _cluster_of(ranks)[0] * GOLDEN % 1).astype(np.int64)
    return np.asarray((ranks + moves * int(rows / math.pi)) % rows * step % rows)
