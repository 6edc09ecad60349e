"""What an engine with adapters is: the inputs that its graph gains, and what an artifact records about them.

A site is a source layer that may take an adapter. A slot holds one adapter for all sites. At a site's offset in a
slot lie `down` as `[rank, inputs]` and then `up` as `[rank, outputs]`, each row padded with zeros to a multiple of
`ALIGNMENT`. PEFT's scaling is folded in, so a row `x` of the layer's input gains `(x @ down.T) @ up`.
"""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from typing import Any, Literal

SLOTS = "adapter_slots"
"""int64 [rows], for each row of a batch or each token of a decoder's step: its slot, `BASE` or `ROUTED`."""
STORE = "adapter_store"
"""[slots, capacity], in the record's format."""
INDEX = "adapter_index"
"""int64 [slots, sites, 2]: each site's offset in its slot, and its rank. A rank of 0 leaves the site alone."""
HEADS = "adapter_heads"
"""With a router, int64 [heads]: the slot of each adapter that it chooses among."""
CHOSEN = "adapter"
"""With a router, an output, int64 [rows]: each row's best head, or `BASE`."""

BASE = -1
ROUTED = -2
ALIGNMENT = 32

IDLE = "the model never calls it there"
"""The reason in `closed` for a layer that PEFT wraps to no effect. An update for it is left out, with a note."""

StoreFormat = Literal["fp32", "fp16"]


def padded(width: int) -> int:
    return -(-width // ALIGNMENT) * ALIGNMENT


@dataclass(frozen=True)
class Site:
    module: str
    inputs: int
    outputs: int
    aliases: list[str] = field(default_factory=list)
    """Its other paths, where the source holds one of its parents under several."""

    def size(self, rank: int) -> int:
        """The elements that an adapter of this rank takes in a slot."""
        return rank * (padded(self.inputs) + padded(self.outputs))


@dataclass(frozen=True)
class AdapterRecord:
    sites: list[Site]
    max_rank: int
    resident: int
    """The number of slots."""
    format: StoreFormat
    files: dict[str, str] = field(default_factory=dict)
    """The file in the artifact for each of the recipe's adapters, in the recipe's order."""
    routed: bool = False
    """Whether a router chooses among `files`."""
    base: str | None = None
    """The hub id of the model, if it has one."""
    closed: dict[str, str] = field(default_factory=dict)
    """Linear layers and tables that are no site, and why. A reason reads well after "since"."""

    @property
    def capacity(self) -> int:
        return sum(site.size(self.max_rank) for site in self.sites)

    @classmethod
    def from_json(cls, content: dict[str, Any]) -> AdapterRecord:
        return replace(cls(**content), sites=[Site(**site) for site in content["sites"]])
