"""An artifact's tokenizer: text to ids, and ids back to text as they come."""

from __future__ import annotations

import itertools
from collections.abc import Sequence

import tokenizers

from tensorsmith.artifact.manifest import REPAIR
from tensorsmith.decoder import TOKENIZER
from tensorsmith.errors import ArtifactError, InputError

BROKEN = "\N{REPLACEMENT CHARACTER}"
LONGEST_CONTEXT = 8


class Tokenizer:
    def __init__(self, content: bytes) -> None:
        try:
            self._inner = tokenizers.Tokenizer.from_buffer(content)
        except Exception as error:  # The library raises plain exceptions.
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
        except Exception as error:
            raise InputError(f"the tokenizer cannot encode {text[:40]!r}: {error}. Give token ids") from None

    def decode(self, ids: list[int]) -> str:
        return str(self._inner.decode(ids, skip_special_tokens=False))

    def is_text(self, token: int) -> bool:
        """A model's vocabulary is often padded beyond its tokenizer's."""
        return token not in self.special and self._inner.id_to_token(token) is not None

    def context(self, prompt: Sequence[int]) -> list[int]:
        """The fewest last tokens of `prompt` that are whole characters. What follows them keeps its first space."""
        if self._inner.decoder is not None:
            tail = list(itertools.takewhile(self.is_text, reversed(prompt[-LONGEST_CONTEXT:])))[::-1]
            for count in range(1, len(tail) + 1):
                if BROKEN not in self.decode(tail[-count:]):
                    return tail[-count:]
        return []


class Detokenizer:
    """Decodes each token behind those of the character before it, since a token's text depends on its place."""

    def __init__(self, tokenizer: Tokenizer, prompt: Sequence[int]) -> None:
        self._tokenizer = tokenizer
        self._start(tokenizer.context(prompt))

    def push(self, token: int) -> str:
        """The whole characters that `token` adds."""
        if not self._tokenizer.is_text(token):
            return ""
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
