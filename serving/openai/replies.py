"""Writes a request's answer in its route's form: whole, or in chunks."""

from __future__ import annotations

import secrets
import time
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import ClassVar

import orjson

from tensorsmith.runtime.decoding import Completion, Piece, Stream
from tensorsmith.runtime.decoding.tokenizer import Tokenizer
from tensorsmith.serving.openai.logprobs import Logprobs
from tensorsmith.serving.openai.order import Order

DONE = b"[DONE]"

Json = dict[str, object]


class Reply(ABC):
    id_prefix: ClassVar[str]
    whole_kind: ClassVar[str]
    chunk_kind: ClassVar[str]

    def __init__(self, order: Order, tokenizer: Tokenizer | None, version: str) -> None:
        asked = order.parameters
        self.streamed = asked.stream
        self._order = order
        self._head: Json = {
            "id": f"{self.id_prefix}-{secrets.token_hex(16)}",
            "object": self.chunk_kind if asked.stream else self.whole_kind,
            "created": int(time.time()),
            "model": asked.model,
            "system_fingerprint": version,
        }
        self._counts = bool(asked.stream_options and asked.stream_options.include_usage)
        self._counts_each = bool(asked.stream_options and asked.stream_options.continuous_usage_stats)
        if self._counts:
            self._head["usage"] = None
        self._gives_ids = asked.return_token_ids or tokenizer is None
        self._logprobs = None if asked.likeliest is None else Logprobs(tokenizer)
        self._given: dict[int, int] = {}
        """The tokens so far of each choice that has begun."""

    def whole(self, streams: Sequence[Stream]) -> bytes:
        """For streams that have finished."""
        choices = [self._choice(index, each.completion(), True) for index, each in enumerate(streams)]
        return orjson.dumps({**self._head, "choices": choices, "usage": self._usage(streams)})

    def chunk(self, index: int, piece: Piece) -> bytes:
        """Nothing for a piece that has nothing to say."""
        first = index not in self._given
        given = self._given[index] = self._given.get(index, 0) + len(piece.token_ids)
        if not (first or piece.text or piece.finish_reason or self._gives_ids or self._logprobs):
            return b""
        chunk = {**self._head, "choices": [self._choice(index, piece, first)]}
        if self._counts_each:
            chunk["usage"] = _counts(len(self._order.prompts[index // self._order.parameters.n]), given)
        return orjson.dumps(chunk)

    def ending(self, streams: Sequence[Stream]) -> list[bytes]:
        if not self._counts:
            return [DONE]
        return [orjson.dumps({**self._head, "choices": [], "usage": self._usage(streams)}), DONE]

    @abstractmethod
    def _content(self, index: int, made: Piece | Completion, first: bool) -> Json:
        """The keys of a choice that differ between the routes."""

    def _choice(self, index: int, made: Piece | Completion, first: bool) -> Json:
        choice = {"index": index, **self._content(index, made, first), "finish_reason": made.finish_reason}
        if self._gives_ids:
            choice["token_ids"] = made.token_ids
        return choice

    def _usage(self, streams: Sequence[Stream]) -> Json:
        """A prompt counts once, and what one of its choices computed for the others was not cached."""
        n = self._order.parameters.n
        prompt, new = sum(map(len, self._order.prompts)), sum(each.generated for each in streams)
        cached = [each.cached_tokens or 0 for each in streams]
        return {
            **_counts(prompt, new),
            "prompt_tokens_details": {
                "cached_tokens": sum(min(cached[start : start + n]) for start in range(0, len(cached), n))
            },
        }


def _counts(prompt: int, new: int) -> Json:
    return {"prompt_tokens": prompt, "completion_tokens": new, "total_tokens": prompt + new}


class CompletionReply(Reply):
    id_prefix, whole_kind, chunk_kind = "cmpl", "text_completion", "text_completion"

    def _content(self, index: int, made: Piece | Completion, first: bool) -> Json:
        order, place = self._order, index // self._order.parameters.n
        return {
            "text": order.echoes[place] + made.text if first and order.echoes else made.text,
            "logprobs": self._logprobs and self._logprobs.for_completion(made, index, order.prompts[place]),
        }


class ChatReply(Reply):
    id_prefix, whole_kind, chunk_kind = "chatcmpl", "chat.completion", "chat.completion.chunk"

    def _content(self, index: int, made: Piece | Completion, first: bool) -> Json:
        said = (
            {"role": "assistant", "content": made.text, "refusal": None} if first else {"content": made.text}
        )
        return {
            "delta" if isinstance(made, Piece) else "message": said,
            "logprobs": self._logprobs and self._logprobs.for_chat(made),
        }
