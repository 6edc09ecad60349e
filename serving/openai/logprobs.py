"""Log-probabilities in each route's form."""

from __future__ import annotations

from collections.abc import Iterator
from functools import cache

from tensorsmith.runtime.decoding import Completion, Piece
from tensorsmith.runtime.decoding.tokenizer import Detokenizer, Tokenizer

IMPOSSIBLE = -9999.0
"""OpenAI's stand-in for minus infinity, which JSON lacks."""

Scored = tuple[int, float, dict[int, float]]


class Logprobs:
    """For the choices of one request, each of whose tokens it sees once and in order."""

    def __init__(self, tokenizer: Tokenizer | None) -> None:
        self._tokenizer = tokenizer
        self._spell = cache(lambda token: _spell(tokenizer, token))
        self._texts: dict[int, tuple[Detokenizer, int]] = {}
        """By choice, with the characters that it has given."""

    def for_chat(self, made: Piece | Completion) -> dict[str, object]:
        content = [
            {**self._entry(token, own), "top_logprobs": [self._entry(*each) for each in top.items()]}
            for token, own, top in _scored(made)
        ]
        return {"content": content, "refusal": None}

    def for_completion(self, made: Piece | Completion, index: int, prompt: list[int]) -> dict[str, object]:
        scored = list(_scored(made))
        return {
            "tokens": [self._spell(token)[0] for token, _, _ in scored],
            "token_logprobs": [max(own, IMPOSSIBLE) for _, own, _ in scored],
            "top_logprobs": [self._by_text({**top, token: own}) for token, own, top in scored],
            "text_offset": [self._offset(token, index, prompt) for token, _, _ in scored],
        }

    def _entry(self, token: int, logprob: float) -> dict[str, object]:
        text, spelling = self._spell(token)
        return {"token": text, "logprob": max(logprob, IMPOSSIBLE), "bytes": spelling}

    def _by_text(self, ranked: dict[int, float]) -> dict[str, float]:
        """Of two tokens with one text, the likelier stays."""
        found: dict[str, float] = {}
        for token, logprob in ranked.items():
            found.setdefault(self._spell(token)[0], max(logprob, IMPOSSIBLE))
        return found

    def _offset(self, token: int, index: int, prompt: list[int]) -> int:
        if self._tokenizer is None:
            return 0
        text, offset = self._texts.get(index) or (Detokenizer(self._tokenizer, prompt), 0)
        self._texts[index] = text, offset + len(text.push(token))
        return offset


def _scored(made: Piece | Completion) -> Iterator[Scored]:
    return zip(made.token_ids, made.logprobs or (), made.top_logprobs or (), strict=True)


def _spell(tokenizer: Tokenizer | None, token: int) -> tuple[str, list[int] | None]:
    if tokenizer is None or (spelling := tokenizer.spelling(token)) is None:
        return f"token_id:{token}", None
    try:
        return spelling.decode(), list(spelling)
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in spelling), list(spelling)
