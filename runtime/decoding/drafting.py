"""Decides which guessed tokens a step checks: those that raise the tokens it can expect for its cost."""

from __future__ import annotations

from collections.abc import Iterable

WEIGHT_TOKENS = 4.0
"""Reading the weights costs a step as much as computing this many tokens. It is fixed and not timed, so that the
same requests always get the same steps."""
LEAST_CHANCE = 1 / (WEIGHT_TOKENS + 1)
"""No step has a use for a guess that is less likely."""
LONGEST_DRAFT = 7
"""Steps of up to eight tokens are those that the kernels run at nearly the pace of memory."""
BUSIEST_STEP = 32
"""A step with this many tokens is bound by arithmetic, so a draft has next to nothing to gain."""


class Budget:
    """Of one step. The more tokens it has, the likelier a guess must be."""

    def __init__(self, tokens: int, step_tokens: int) -> None:
        self._room = min(step_tokens, BUSIEST_STEP) - tokens
        self._expected = float(tokens)
        self._cost = WEIGHT_TOKENS + tokens

    def draft(self, guesses: Iterable[tuple[int, float]], most: int) -> list[int]:
        """The first of `guesses` that pay, and no more than `most`."""
        draft: list[int] = []
        most = min(most, self._room, LONGEST_DRAFT)
        for token, chance in guesses:
            if len(draft) >= most or chance * self._cost <= self._expected:
                break
            draft.append(token)
            self._expected += chance
            self._cost += 1
        self._room -= len(draft)
        return draft
