"""What the benchmarks ask of an engine, ours or a peer's."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

Tokens = list[int]
Logits = NDArray[np.float32]


@dataclass(frozen=True)
class Timing:
    first: float
    """Seconds until every prompt has its first new token."""
    rest: float
    """Seconds from then until every prompt has its last."""
    later_tokens: int
    """How many tokens came in the `rest`."""


class Contender(Protocol):
    def generate(self, prompts: list[Tokens], new_tokens: int) -> Timing:
        """Continues all the prompts at once, greedily, and past any end token."""

    def logits(self, tokens: Tokens) -> Logits:
        """`[tokens, vocabulary]`."""
