"""The options of a call that generates, and the checked settings that its prompts share."""

from __future__ import annotations

import time
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import TypedDict

from tensorsmith.decoder import DecoderRecord
from tensorsmith.errors import InputError
from tensorsmith.runtime.decoding import arguments
from tensorsmith.runtime.decoding.sampling import Sampling
from tensorsmith.runtime.decoding.tokenizer import Tokenizer

SHARED = ""
"""The namespace of the prefixes that any request may use."""


class Options(TypedDict, total=False):
    top_k: int | None
    top_p: float | None
    seed: int | Sequence[int | None] | None
    stop: str | Sequence[str] | None
    logprobs: int | None
    cache_prefix: bool
    prompt_lookup: bool | None


@dataclass(frozen=True)
class Settings:
    sampling: Sampling
    stop_tokens: frozenset[int]
    stop: tuple[str, ...]
    logprobs: int | None
    tokenizer: Tokenizer | None
    namespace: Hashable | None
    prompt_lookup: bool
    started: float


def read_settings(
    record: DecoderRecord,
    tokenizer: Tokenizer | None,
    temperature: float,
    ignore_eos: bool,
    options: Options,
    *,
    prompt_lookup: bool,
) -> Settings:
    """`prompt_lookup` holds unless the options say otherwise."""
    if unknown := options.keys() - Options.__optional_keys__:
        raise InputError(
            f"there is no option {min(unknown)!r}. There are {', '.join(Options.__annotations__)}"
        )
    stop = arguments.stop_strings(options.get("stop"))
    stop_tokens = set() if arguments.flag("ignore_eos", ignore_eos) else set(record.stop_tokens)
    if stop:
        if tokenizer is None:
            raise InputError("stop strings need a tokenizer, and this model has none. Leave out stop")
        # A special token has no text in which to find it.
        stop_tokens |= {token for token, text in tokenizer.special.items() if text in stop}
    logprobs = options.get("logprobs")
    if isinstance(logprobs, bool):
        logprobs = 0 if logprobs else None
    cached = arguments.flag("cache_prefix", options.get("cache_prefix", True)) and record.pool
    if (asked := options.get("prompt_lookup")) is not None:
        prompt_lookup = arguments.flag("prompt_lookup", asked)
    return Settings(
        arguments.sampling(temperature, options.get("top_k"), options.get("top_p")),
        frozenset(stop_tokens),
        stop,
        None if logprobs is None else arguments.whole("logprobs", logprobs, 0, record.vocabulary),
        tokenizer,
        SHARED if cached else None,
        prompt_lookup,
        time.perf_counter(),
    )
