"""What a split model is: which ranks hold which graphs, and the way that a batch takes through them.

The ranks are `stages` groups of `group` each: rank = stage * group + place. The model is cut into legs, each held
by one stage, and each leg into one shard for every place. The shards of a leg run together and meet in collectives.
A leg's inputs and outputs are whole, and the same on each place, but for the KV pool, of which a shard has its own
part. Every shard of a leg has the same other inputs and outputs.
"""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from typing import Any, Literal

MOST_RANKS = 1024


@dataclass(frozen=True)
class Leg:
    stage: int
    """A stage may hold several legs. The first does where a tied table is both the embedding and the head."""
    takes: list[str]
    """The inputs that the previous leg gives. Its others are the model's own, of which it may read only some."""
    gives: list[str]
    """Its outputs, but for the pool. The last leg's are the model's."""


@dataclass(frozen=True)
class Meeting:
    """A collective of `dialect/nccl.py` between the segments of a shard, whose runtime has none of its own."""

    after: int
    """The number of segments that run before it."""
    kind: Literal["sum", "max", "gather"]
    takes: str
    gives: str


@dataclass(frozen=True)
class RankRecord:
    weight_bytes: int
    block_bytes: int = 0
    """What one block of the KV pool takes on this rank."""
    holds: list[str] = field(default_factory=list)
    """Its share in words, for the report."""


@dataclass(frozen=True)
class SplitRecord:
    group: int
    kinds: list[str]
    """What is spread over a group: any of `tensor`, `expert` and `tables`."""
    legs: list[Leg]
    ranks: list[RankRecord]

    @property
    def stages(self) -> int:
        return len(self.ranks) // self.group

    def shards_of(self, rank: int) -> dict[int, int]:
        """For each leg that `rank` runs, the place of its graph among a target's `shards`."""
        stage, place = divmod(rank, self.group)
        return {n: n * self.group + place for n, leg in enumerate(self.legs) if leg.stage == stage}

    @classmethod
    def from_json(cls, content: dict[str, Any]) -> SplitRecord:
        return replace(
            cls(**content),
            legs=[Leg(**leg) for leg in content["legs"]],
            ranks=[RankRecord(**rank) for rank in content["ranks"]],
        )
