"""A graph of one Route node, hard inputs for it, and what routing means in PyTorch."""

import numpy as np

from tensorsmith.adapters import BASE, ROUTED
from tensorsmith.dialect import route
from tensorsmith.dialect.route import Policy
from tests.graphs import Sketch

POLICIES = [
    Policy(1),
    Policy(5),
    Policy(5, 0.7, 2, 3),
    Policy(5, 3.0, 5, 0),
    Policy(37, 1.3, 4),
    Policy(5, 1e-60, 3, 4),
    Policy(5, 1e30, 3),
]


def route_graph(policy):
    g = Sketch()
    logits = g.input("logits", ["rows", policy.heads])
    asked, heads = g.input("asked", ["rows"], np.int64), g.input("heads", [policy.heads], np.int64)
    slots, shares, chosen = route.write(g, logits, asked, heads, policy)
    return g.finish(slots=slots, shares=shares, chosen=chosen)


def hard_feeds(policy, rows):
    """Ties, large scores, scores that are not finite, and callers' slots within and outside the heads."""
    rng, count = np.random.default_rng(rows), policy.heads
    logits = rng.normal(size=(rows, count)).astype(np.float32)
    logits[1::3] = logits[1::3].round()
    logits[2::7] *= 1e30
    for row in range(4, rows, 5):
        logits[row, rng.integers(count)] = rng.choice([np.nan, np.inf, -np.inf])
    asked = np.where(rng.random(rows) < 0.7, ROUTED, rng.integers(BASE, count + 3, rows))
    return {"logits": logits, "asked": asked, "heads": rng.permutation(count + 3)[:count]}


def head_shares(logits, policy):
    """Each row's weight for each head, and its best head."""
    import torch

    scores = torch.tensor(logits, dtype=torch.float64)
    best = scores.argsort(dim=1, descending=True, stable=True)[:, : policy.top_k]
    shares = torch.zeros_like(scores).scatter(
        1, best, (scores.gather(1, best) / policy.temperature).softmax(1)
    )
    missing = ~scores.isfinite().all(1)
    shares[missing] = (torch.arange(policy.heads) == policy.fallback).double()
    return shares.numpy(), torch.where(missing, policy.fallback, best[:, 0]).numpy()
