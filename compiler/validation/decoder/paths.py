"""Runs passages through both paths of a decoder: all of them by prefill, and stretches of them token by token."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Protocol, TypeVar

import numpy as np

from tensorsmith.compiler.validation.decoder.passages import Passage
from tensorsmith.compiler.validation.decoder.tokens import TokenPair, compare, extrapolate
from tensorsmith.decoder import DECODED, LOGITS
from tensorsmith.errors import RunError
from tensorsmith.progress import Advance
from tensorsmith.signature import Array

DECODED_TOKENS = 256
FEWEST_STRETCHES = 8
PREFILLS = (1, 150, 15, 96, 47, 201, 7, 70)
"""How many tokens come before each stretch: on, beside and away from the edges of blocks."""
IN_FLIGHT = 4

Item = TypeVar("Item")
Result = TypeVar("Result")


class Predictor(Protocol):
    def logits(self, token_ids: list[int], *, prefill: int | None = None) -> Array: ...


@dataclass(frozen=True)
class Stretch:
    window: int
    start: int
    end: int


def choose_stretches(passages: list[Passage]) -> list[Stretch]:
    """About `DECODED_TOKENS`, spread over the windows."""
    steps = DECODED_TOKENS // min(len(passages), FEWEST_STRETCHES)
    stretches: list[Stretch] = []
    for window in np.random.default_rng(0).permutation(len(passages)).tolist():
        if sum(each.end - each.start for each in stretches) >= DECODED_TOKENS:
            break
        length = len(passages[window].ids)
        start = max(1, min(PREFILLS[len(stretches) % len(PREFILLS)], length - steps))
        if start < length:
            stretches.append(Stretch(window, start, min(length, start + steps)))
    return stretches


def run_paths(
    predictor: Predictor, passages: list[Passage], vocabulary: int, advance: Advance
) -> dict[str, TokenPair]:
    prefilled = []
    for passage in passages:
        prefilled.append(compare(passage, predict(predictor, passage.ids, vocabulary)))
        advance(0.75 / len(passages))

    def decode(stretch: Stretch) -> tuple[int, int, Array]:
        passage = passages[stretch.window]
        logits = predict(predictor, passage.ids[: stretch.end], vocabulary, stretch.start)
        return stretch.window, stretch.start, compare(passage, logits, stretch.start)

    decoded = at_once(decode, choose_stretches(passages))
    advance(0.25)
    return {LOGITS: TokenPair(prefilled)} | ({DECODED: extrapolate(prefilled, decoded)} if decoded else {})


def predict(predictor: Predictor, ids: Array, vocabulary: int, prefill: int | None = None) -> Array:
    logits = predictor.logits(ids.tolist(), prefill=prefill)
    if logits.shape != (len(ids), vocabulary):
        raise RunError(f"{LOGITS!r} is {list(logits.shape)}, where the source gives {[len(ids), vocabulary]}")
    return logits


def at_once(work: Callable[[Item], Result], items: Iterable[Item]) -> list[Result]:
    """Calls from several threads share steps and the pool, as requests do."""
    with ThreadPoolExecutor(IN_FLIGHT) as threads:
        return list(threads.map(work, items))
