"""Random adapters in a store, and what they add to a layer according to NumPy."""

import numpy as np

from tensorsmith.adapters import INDEX, STORE, padded


class Store:
    """`ranks[slot][site]`. Whatever no adapter covers holds NaN."""

    def __init__(self, sites, ranks, dtype=np.float32, max_rank=None, seed=0):
        random = np.random.default_rng(seed)
        capacity = sum(site.size(max_rank or np.max(ranks)) for site in sites)
        self.store = np.full((len(ranks), capacity), np.nan, dtype)
        self.index = np.zeros((len(ranks), len(sites), 2), np.int64)
        self.updates = {}
        for slot, row in enumerate(ranks):
            offset = 0
            for number, (site, rank) in enumerate(zip(sites, row, strict=True)):
                self.index[slot, number] = offset, rank
                pair = []
                for width in (site.inputs, site.outputs):
                    matrix = self.store[slot, offset : offset + rank * padded(width)].reshape(
                        rank, padded(width)
                    )
                    matrix[:] = 0
                    matrix[:, :width] = random.normal(0, 0.3, (rank, width))
                    pair.append(matrix[:, :width].astype(np.float64))
                    offset += matrix.size
                self.updates[slot, site.module] = pair[0].T @ pair[1]

    @property
    def feeds(self):
        return {STORE: self.store, INDEX: self.index}

    def update(self, slot, module):
        """`[inputs, outputs]`, or 0."""
        return self.updates.get((slot, module), 0)
