"""A sequence as the scheduler sees it, and its share of a step."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Generic, TypeVar

from tensorsmith.adapters import BASE
from tensorsmith.runtime.adapters.slots import Adapter
from tensorsmith.runtime.decoding.lookup import Lookup
from tensorsmith.runtime.decoding.pool import Key


class TokenSequence:
    """Its owner appends to `tokens` and moves `wanted` on. The rest is the scheduler's."""

    def __init__(
        self, tokens: list[int], wanted: int, namespace: Hashable | None, adapter: Adapter | None = None
    ) -> None:
        self.tokens = tokens
        self.wanted = wanted
        """The first position whose logits are still needed. It and all after it run, cached or not."""
        self.namespace = namespace if adapter is None or namespace is None else (namespace, adapter.version)
        """Prefixes are shared within a namespace, and one version of an adapter. With None, nothing is cached."""
        self.adapter = adapter
        self.slot = BASE
        """Where its adapter lies during a step."""
        self.cached: int | None = None
        """How many tokens the prefix cache had when it first ran. None until then."""
        self.lookup: Lookup | None = None
        """Its owner sets one if it wants drafts."""
        self.forget()

    def forget(self) -> None:
        self.blocks: list[int] = []
        self.computed = 0
        """How many tokens have their keys and values in `blocks`, once the steps planned so far have run."""
        self.published = 0
        self.serial = 0
        """Stands for the tokens of the first `published` blocks."""

    def key(self, index: int, serial: int, block_size: int) -> Key:
        return self.namespace, serial, tuple(self.tokens[index * block_size : (index + 1) * block_size])


S_co = TypeVar("S_co", bound=TokenSequence, covariant=True)


@dataclass(slots=True)
class Chunk(Generic[S_co]):
    """A step runs `tokens[start:stop]` and then `draft`, and gives logits for the last `rows` of all those."""

    sequence: S_co
    start: int
    stop: int
    rows: int
    draft: Sequence[int] = ()
    """Guesses at the next tokens. They stay out of the sequence, which other threads read."""
