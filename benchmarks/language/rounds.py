"""Gives contenders turns at fresh prompts, and compares them round by round."""

from __future__ import annotations

import statistics
import sys
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TypeVar

import numpy as np

from benchmarks.harness import SETTLE_SECONDS
from benchmarks.language.contender import Tokens

T = TypeVar("T")

TOKEN_IDS = (100, 30_000)
"""Clear of the special tokens. How long a step takes does not depend on its tokens."""


class Prompts:
    """Seeded random tokens. No two prompts share a prefix, so a prefix cache never helps."""

    def __init__(self, seed: int) -> None:
        self._random = np.random.default_rng(seed)

    def draw(self, lengths: Iterable[int]) -> list[Tokens]:
        return [self._random.integers(*TOKEN_IDS, length).tolist() for length in lengths]


def take_turns(turns: Mapping[str, Callable[[Prompts], T]], rounds: int) -> dict[str, list[T]]:
    """Each contender's result in each round. All draw the same prompts, and each round has its own."""
    results: dict[str, list[T]] = {name: [] for name in turns}
    prompts = {name: Prompts(seed=0) for name in turns}
    for index in range(rounds):
        print(f"Round {index + 1} of {rounds}", file=sys.stderr)
        # Every other round runs backwards, so that a steady drift favours nobody.
        for name in list(turns)[:: -1 if index % 2 else 1]:
            time.sleep(SETTLE_SECONDS)
            results[name].append(turns[name](prompts[name]))
    return results


def ratio(numerators: Sequence[float], denominators: Sequence[float]) -> str:
    """The median of the rounds' ratios, and their range."""
    ratios = [above / below for above, below in zip(numerators, denominators, strict=True)]
    return f"{statistics.median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f})"
