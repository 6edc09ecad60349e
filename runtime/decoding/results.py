"""What generation gives back."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Literal

FinishReason = Literal["stop", "length", "cancelled"]


@dataclass(frozen=True)
class Completion:
    """The new tokens of one prompt. Each list has an entry for each of them."""

    token_ids: list[int]
    text: str
    """Without special tokens, and cut before a stop string. Empty for a model without a tokenizer."""
    finish_reason: FinishReason
    prompt_tokens: int
    logprobs: list[float] | None = None
    """Natural logarithms under the model's own distribution, before temperature, top-k and top-p."""
    top_logprobs: list[dict[int, float]] | None = None
    """The likeliest tokens in each place, the likeliest first."""
    token_seconds: list[float] = field(default_factory=list, compare=False, repr=False)
    """When each token's step ended, counted from the call."""


@dataclass(frozen=True)
class Piece:
    """One token of a stream, and the text that became certain with it, which may be none."""

    text: str
    token_ids: list[int]
    """Only the last piece can be without a token."""
    finish_reason: FinishReason | None = None
    """Set on the last piece."""
    logprobs: list[float] | None = None
    top_logprobs: list[dict[int, float]] | None = None
