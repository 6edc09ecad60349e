"""Turns what a caller gives as prompts into token ids that the model can run, or says why not."""

from __future__ import annotations

import reprlib
from collections.abc import Iterable, Mapping, Sequence, Set
from numbers import Integral, Number

import numpy as np

from tensorsmith.decoder import DecoderRecord
from tensorsmith.errors import InputError
from tensorsmith.runtime.decoding import arguments
from tensorsmith.runtime.decoding.tokenizer import Tokenizer
from tensorsmith.signature import Array

Prompt = str | Sequence[int] | Array

MOST_CHARACTERS_A_TOKEN = 256
"""A text with more than this for each token of the context is refused without being tokenized."""


class TooLong(InputError):
    """A prompt does not fit the context or the pool."""


class Prompts:
    def __init__(self, record: DecoderRecord, tokenizer: Tokenizer | None) -> None:
        self._record = record
        self._tokenizer = tokenizer

    def many(self, prompts: object) -> list[list[int]]:
        """A string, or a list of numbers, is one prompt."""
        prompts = _plain(prompts)
        if isinstance(prompts, bytes | bytearray | Mapping | Set) or not isinstance(prompts, Iterable):
            raise InputError(
                f"prompts must be a list of strings or of lists of token ids; got {reprlib.repr(prompts)}"
            )
        given = [prompts] if isinstance(prompts, str) else list(prompts)
        if given and isinstance(given[0], Number):
            given = [given]
        return [
            self.one(each, f"prompt {n}" if len(given) > 1 else "the prompt") for n, each in enumerate(given)
        ]

    def one(self, prompt: object, name: str = "the prompt", *, framed: bool = True) -> list[int]:
        given = self._encode(prompt, name, framed) if isinstance(prompt, str) else _plain(prompt)
        if not isinstance(given, Sequence) or isinstance(given, bytes | bytearray):
            raise InputError(f"{name} must be a string or a list of token ids; got {reprlib.repr(prompt)}")
        if not given:
            raise InputError(f"{name} is empty. Give at least one token")
        self._check_length(name, len(given))
        ids, vocabulary = list(given), self._record.vocabulary
        if set(map(type, ids)) == {int} and min(ids) >= 0 and max(ids) < vocabulary:
            return ids
        for place, token in enumerate(ids):
            if not isinstance(token, Integral) or isinstance(token, bool):
                problem = f"{reprlib.repr(token)} ({type(token).__name__}), which is not a token id,"
            elif not 0 <= int(token) < vocabulary:
                problem = f"the token {token}, which is outside the vocabulary,"
            else:
                continue
            raise InputError(f"{name} has {problem} at position {place}. Valid ids are 0 to {vocabulary - 1}")
        return list(map(int, ids))

    def _encode(self, text: str, name: str, framed: bool) -> list[int]:
        if self._tokenizer is None:
            raise InputError(f"{name} is text, and this model has no tokenizer. Give token ids")
        if len(text) > MOST_CHARACTERS_A_TOKEN * self._record.context:
            raise TooLong(
                f"{name} has {len(text):,} characters, far more than the context of {self._record.context} tokens "
                "can hold. Shorten it"
            )
        return self._tokenizer.encode(arguments.unicode(name, text), framed=framed) if text else []

    def _check_length(self, name: str, count: int) -> None:
        record = self._record
        if count > record.context:
            since = f", since {record.context_reason}" if record.context_reason else ""
            raise TooLong(
                f"{name} has {count} tokens, and the context holds {record.context}{since}. Shorten it"
            )
        if record.pool and count > record.longest:
            raise TooLong(
                f"{name} has {count} tokens, and the KV pool holds {record.longest} ({record.pool.blocks} blocks of "
                f"{record.pool.block_size}). Shorten it, or compile with more `memory` or `blocks` under `page_kv`"
            )


def _plain(value: object) -> object:
    return np.asarray(value).tolist() if hasattr(value, "__array__") else value
