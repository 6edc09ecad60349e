"""Decides which guessed tokens a step checks: those that raise the tokens it can expect for its cost."""

from __future__ import annotations

from collections.abc import Iterable

WEIGHT_TOKENS = 4.0
"""Reading the weights costs a step as much as computing this many tokens. It is fixed and not timed, so that the
same requests always get the same steps."""
LONGEST_DRAFT = 15
BUSIEST_STEP = 32
"""A step with this many tokens is bound by arithmetic, so a draft has next to nothing to gain."""


class Budget:
    """Of one step. The more tokens it has, the likelier a guess must be."""

    def __init__(self, tokens: int, step_tokens: int) -> None:
        self.room = min(step_tokens, BUSIEST_STEP) - tokens
        self._expected = float(tokens)
        self._cost = WEIGHT_TOKENS + tokens

    def draft(self, guesses: Iterable[tuple[int, float]], most: int) -> list[int]:
        """The first of `guesses` that pay, and no more than `most`."""
        draft: list[int] = []
        most = min(most, self.room, LONGEST_DRAFT)
        for token, chance in guesses:
            if len(draft) >= most or chance * self._cost <= self._expected:
                break
            draft.append(token)
            self._expected += chance
            self._cost += 1
        self.room -= len(draft)
        return draft
