"""An artifact's tokenizer: text to ids, and ids back to text as they come."""

from __future__ import annotations

import itertools
import re
from collections.abc import Sequence

import tokenizers

from tensorsmith.artifact.manifest import REPAIR
from tensorsmith.decoder import TOKENIZER
from tensorsmith.errors import ArtifactError, InputError, RunError

BROKEN = "\N{REPLACEMENT CHARACTER}"
LONGEST_CONTEXT = 8
BYTE_TOKEN = re.compile(r"<0x([0-9A-Fa-f]{2})>")
_VISIBLE = [*range(33, 127), *range(161, 173), *range(174, 256)]
BYTE_OF_LETTER = {chr(byte): byte for byte in _VISIBLE} | {
    chr(256 + place): byte for place, byte in enumerate(sorted(set(range(256)) - set(_VISIBLE)))
}
"""A byte-level vocabulary writes visible bytes as themselves, and the others in order from U+0100."""


class Tokenizer:
    def __init__(self, content: bytes) -> None:
        try:
            self._inner = tokenizers.Tokenizer.from_buffer(content)
        except BaseException as error:
            _raise_if_interrupt(error)
            raise ArtifactError(
                f"tokenizers {tokenizers.__version__} cannot read {TOKENIZER}: {error}. Upgrade it. Or: {REPAIR}"
            ) from None
        self._inner.no_truncation()
        self._inner.no_padding()
        added = self._inner.get_added_tokens_decoder()
        self.special = {token: each.content for token, each in added.items() if each.special}

    def encode(self, text: str, *, framed: bool) -> list[int]:
        """With `framed`, the tokenizer adds what it puts around any text, such as a start token."""
        try:
            # Unlike `encode`, this lets other threads run meanwhile.
            return list(self._inner.encode_batch_fast([text], add_special_tokens=framed)[0].ids)
        except BaseException as error:
            _raise_if_interrupt(error)
            raise InputError(f"the tokenizer cannot encode {text[:40]!r}: {error}. Give token ids") from None

    def decode(self, ids: list[int]) -> str:
        try:
            return str(self._inner.decode(ids, skip_special_tokens=False)) if ids else ""
        except BaseException as error:
            _raise_if_interrupt(error)
            raise RunError(
                f"the tokenizer cannot decode the tokens {ids[-LONGEST_CONTEXT:]}: {error}. Check the `decoder` in "
                f"the model's {TOKENIZER}"
            ) from None

    def is_text(self, token: int) -> bool:
        """A model's vocabulary is often padded beyond its tokenizer's."""
        return token not in self.special and self._inner.id_to_token(token) is not None

    def spelling(self, token: int) -> bytes | None:
        """Its bytes in the middle of a text, which may be part of a character. None if it has no such token."""
        if (name := self._inner.id_to_token(token)) is None:
            return None
        if token in self.special:
            return str(self.special[token]).encode()
        if BROKEN in (alone := self.decode([token])):
            if byte := BYTE_TOKEN.fullmatch(name):
                return bytes.fromhex(byte[1])
            if BYTE_OF_LETTER.keys() >= set(name):
                return bytes(BYTE_OF_LETTER[letter] for letter in name)
        # The first token of a text may lose its space.
        return self.decode([token, token])[len(alone) :].encode()

    def context(self, prompt: Sequence[int]) -> list[int]:
        """The last few tokens of `prompt` that are whole characters. What follows them keeps its first space."""
        if self._inner.decoder is not None:
            tail = list(itertools.takewhile(self.is_text, reversed(prompt[-LONGEST_CONTEXT:])))[::-1]
            for stop in range(len(tail), 0, -1):
                for start in reversed(range(stop)):
                    if BROKEN not in self.decode(tail[start:stop]):
                        return tail[start:stop]
        return []


def _raise_if_interrupt(error: BaseException) -> None:
    """The library raises plain exceptions, and panics, whose class is no `Exception` and cannot be imported."""
    if not isinstance(error, Exception) and type(error).__name__ != "PanicException":
        raise error


class Detokenizer:
    """Decodes each token behind those of the character before it, since a token's text depends on its place."""

    def __init__(self, tokenizer: Tokenizer, prompt: Sequence[int]) -> None:
        self._tokenizer = tokenizer
        # Nothing is decoded before `push`, where a failure ends one request and not the step.
        self._prompt: Sequence[int] | None = prompt[-LONGEST_CONTEXT:]
        self._start([])

    def push(self, token: int) -> str:
        """The whole characters that `token` adds."""
        if not self._tokenizer.is_text(token):
            return ""
        if self._prompt is not None:
            self._start(self._tokenizer.context(self._prompt))
            self._prompt = None
        self._pending.append(token)
        text = self._pending_text()
        whole = text.rstrip(BROKEN)
        new = whole[self._given :]
        if whole == text:
            self._start(self._pending)
        else:
            self._given += len(new)
        return new

    def flush(self) -> str:
        """The bytes that never became a character, as replacement characters."""
        return self._pending_text()[self._given :] if self._pending else ""

    def _start(self, context: list[int]) -> None:
        self._context = context
        self._context_text = self._tokenizer.decode(context)
        self._pending: list[int] = []
        self._given = 0

    def _pending_text(self) -> str:
        text = self._tokenizer.decode(self._context + self._pending)
        if text.startswith(self._context_text):
            return text[len(self._context_text) :]
        # Byte fallback spoils a whole run of bytes for one bad byte, even characters that were already given.
        return self._tokenizer.decode(self._pending)
