"""Checks the numbers and strings that steer generation."""

from __future__ import annotations

import math
import reprlib
from collections.abc import Sequence
from numbers import Integral, Real

import numpy as np

from tensorsmith.errors import InputError
from tensorsmith.runtime.decoding.sampling import Sampling

MOST_STOPS = 256
LONGEST_STOP = 4096


def whole(name: str, value: object, low: float = 0, high: float = math.inf) -> int:
    if isinstance(value, Integral) and not isinstance(value, bool) and low <= int(value) <= high:
        return int(value)
    span = f" from {low} to {high}" if high < math.inf else f", {low} or more" if low > -math.inf else ""
    raise InputError(f"{name} must be a whole number{span}; got {reprlib.repr(value)}")


def flag(name: str, value: object) -> bool:
    if isinstance(value, Integral | np.bool_) and value in (0, 1):
        return bool(value)
    raise InputError(f"{name} must be True or False; got {reprlib.repr(value)}")


def for_each(name: str, value: object, prompts: int) -> list[object]:
    """One value for all prompts, or one for each."""
    value = value.tolist() if isinstance(value, np.ndarray) else value
    if not isinstance(value, Sequence) or isinstance(value, str | bytes):
        return [value] * prompts
    if len(value) != prompts:
        raise InputError(f"{name} has {len(value)} values for {prompts} prompts. Give one, or one for each")
    return list(value)


def sampling(temperature: object, top_k: object, top_p: object) -> Sampling:
    if not 0 <= (heat := _real(temperature)) < math.inf:
        raise InputError(
            f"temperature must be a finite number, 0 (greedy) or more; got {reprlib.repr(temperature)}"
        )
    if not 0 < (share := 1.0 if top_p is None else _real(top_p)) <= 1:
        raise InputError(f"top_p must be above 0 and at most 1 (all tokens); got {reprlib.repr(top_p)}")
    return Sampling(heat, 0 if top_k is None else whole("top_k", top_k), share)


def stop_strings(stop: object) -> tuple[str, ...]:
    given = () if stop is None else (stop,) if isinstance(stop, str) else stop
    if not isinstance(given, Sequence | set | frozenset) or not all(
        isinstance(each, str) and each for each in given
    ):
        raise InputError(f"stop must be a string or a list of strings, none empty; got {reprlib.repr(stop)}")
    if len(given) > MOST_STOPS or any(len(each) > LONGEST_STOP for each in given):
        raise InputError(f"stop takes at most {MOST_STOPS} strings of at most {LONGEST_STOP} characters")
    return tuple(unicode("stop", each) for each in given)


def unicode(name: str, text: str) -> str:
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise InputError(
            f"{name} is not valid Unicode: character {error.start} is the lone surrogate {text[error.start]!a}. "
            "Decode the text with the encoding that it was written in"
        ) from None
    return text


def _real(value: object) -> float:
    """NaN, which lies in no range, for what is no number."""
    try:
        return float(value) if isinstance(value, Real) and not isinstance(value, bool) else math.nan
    except OverflowError:
        return math.nan
