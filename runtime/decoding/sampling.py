"""Chooses a token from a row of logits: temperature, then top-k, then top-p."""

from __future__ import annotations

import hashlib
import struct
from dataclasses import dataclass

import numpy as np

from tensorsmith.signature import Array

GROUP = 256
LARGEST_SCALE = 1e30


@dataclass(frozen=True)
class Sampling:
    temperature: float = 0.0
    top_k: int = 0
    top_p: float = 1.0


def sample(logits: Array, peak: float, sampling: Sampling, seed: int, place: int) -> int:
    """`peak` is the largest logit. Chance depends on `seed` and `place` alone, so a draw can be made again."""
    ids, weights = candidates(logits, peak, sampling)
    digest = hashlib.blake2b(b"%x %x" % (seed, place), digest_size=16).digest()
    coarse, fine = struct.unpack("<QQ", digest)
    # A group, then a token in it. That is quicker than one running sum, and less moved by the logits' rounding.
    start = GROUP * _draw(np.add.reduceat(weights, np.arange(0, len(weights), GROUP)), coarse)
    index = start + _draw(weights[start : start + GROUP], fine)
    return index if ids is None else int(ids[index])


def candidates(logits: Array, peak: float, sampling: Sampling) -> tuple[Array | None, Array]:
    """The tokens that top-k leaves (None for all), and weights in proportion to their chances."""
    ids = None
    if 0 < sampling.top_k < len(logits):
        ids = np.flatnonzero(logits >= np.partition(logits, -sampling.top_k)[-sampling.top_k])
        logits = logits[ids]
    weights = _exponentials(
        logits, peak, min(max(1 / sampling.temperature, 1 / LARGEST_SCALE), LARGEST_SCALE)
    )
    if sampling.top_p < 1:
        _keep_nucleus(weights, sampling.top_p)
    return ids, weights


def log_probabilities(logits: Array, peak: float, token: int, top: int) -> tuple[float, dict[int, float]]:
    """Of `token`, and of the `top` likeliest tokens."""
    total = peak + float(np.log(_exponentials(logits, peak, 1.0).sum()))
    best = np.flatnonzero(logits >= np.partition(logits, -top)[-top]) if top else np.empty(0, np.int64)
    best = best[np.argsort(-logits[best], kind="stable")[:top]]
    return float(logits[token]) - total, {int(each): float(logits[each]) - total for each in best}


def _exponentials(logits: Array, peak: float, scale: float) -> Array:
    with np.errstate(over="ignore", under="ignore"):
        weights: Array = logits - peak
        weights *= scale
        np.exp(weights, out=weights)
    return weights


def _keep_nucleus(weights: Array, share: float) -> None:
    """Zeroes all but the fewest likeliest tokens that make up `share`."""
    total = float(weights.sum())
    # All that lie below this bound weigh less together than what is cut, and so need no sorting.
    ranked = np.sort(weights[weights >= min(1.0, (1 - share) * total / len(weights))])[::-1]
    last = min(int(ranked.cumsum(dtype=np.float64).searchsorted(share * total)), len(ranked) - 1)
    weights *= weights >= ranked[last]
    if surplus := np.count_nonzero(ranked[last + 1 :] == ranked[last]):
        weights[np.flatnonzero(weights == ranked[last])[-surplus:]] = 0


def _draw(weights: Array, bits: int) -> int:
    sums = weights.cumsum(dtype=np.float64)
    # The point lies above 0 and not above the total, so a weight of 0 is never drawn.
    return int(sums.searchsorted(((bits >> 11) + 1) / 2**53 * sums[-1]))
