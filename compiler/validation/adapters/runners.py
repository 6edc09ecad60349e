"""Makes an engine with adapters answer as if it had been built for one of them."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol, cast

from tensorsmith.runtime.engine import Engine
from tensorsmith.signature import Array, Batch, Signature


class Switch(Protocol):
    def run(self, batch: Batch, adapters: Sequence[str | None], /) -> Batch: ...


@dataclass(frozen=True)
class Pinned:
    runner: Switch
    signature: Signature
    adapter: str | None
    """None is the base, also where there is a router."""

    def run(self, batch: Batch) -> Batch:
        return self.runner.run(batch, [self.adapter] * self.signature.count_rows(batch))

    def logits(self, token_ids: list[int], *, prefill: int | None = None) -> Array:
        """Only a decoder has them."""
        return cast(Engine, self.runner).logits(token_ids, self.adapter, prefill=prefill)
