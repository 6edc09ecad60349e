"""The tower with tables far larger than its recipe's `memory`, and skewed traffic for it."""

import numpy as np

from tests.towers import tower_weights, write_tower

USERS, FILMS = 9_001, 20_011
MEMORY = 256 << 10


def large_weights():
    rng = np.random.default_rng(2)
    shapes = {"users": (USERS, 12), "films": (FILMS, 20)}
    return tower_weights() | {
        name: rng.normal(size=each).astype(np.float32) / 4 for name, each in shapes.items()
    }


def skewed_batch(rows, items=4, seed=1):
    rng = np.random.default_rng(seed)
    return {
        "user": rng.zipf(1.2, rows) * 7919 % USERS,
        "history": rng.zipf(1.2, (rows, items)) * 7919 % FILMS,
        "dense": rng.normal(size=(rows, 5)).astype(np.float32),
    }


def write_tiered(folder, passes=None, **sections):
    folder.mkdir(parents=True, exist_ok=True)
    np.savez(folder / "log.npz", **skewed_batch(600, seed=0))
    passes = {"place_tables": {"access_log": "log.npz", "memory": f"{MEMORY >> 10}KiB"}} | (passes or {})
    axes = {"batch": {"min": 1, "opt": 16, "max": 64}, "items": {"min": 1, "opt": 4, "max": 8}}
    return write_tower(folder, large_weights(), passes=passes, axes=axes, **sections)
