"""What `place_tables` decided, as the manifest carries it under `passes` in the entry named `place_tables`."""

from __future__ import annotations

from dataclasses import dataclass, field

from tensorsmith.passes.base import PassLog


@dataclass(frozen=True)
class Point:
    """In JSON, `{"memory": 1048576, "hit_rate": 0.93}`. A curve is a list of these, by rising memory."""

    memory: int
    hit_rate: float
    """The share of lookups that need no read: learned on the log's earlier part, measured on its later part."""


@dataclass(frozen=True)
class Placement:
    """One table, or with a split one rank's slice of it. In JSON, an object with these keys."""

    name: str
    rank: int | None
    """None without a split."""
    first_row: int
    rows: int
    format: str
    file_bytes: int
    resident_bytes: int
    """The most that it adds to a process: map, pinned rows and cache."""
    order: str
    """"co-access", "frequency" or "id"."""
    ordered_rows: int
    """The rows that were moved to the front."""
    pinned_rows: int | None
    """None where the whole table is in memory."""
    cached_rows: int
    layout: str
    """"rows" or "interleaved"."""
    lookups: int
    """In the log."""
    seen_rows: int
    """The distinct rows that the log read."""
    hit_rate: float | None
    """Estimated for this placement. None where the log cannot tell."""
    curve: list[Point]
    """Against the table's own `resident_bytes`. Empty where the log cannot tell."""


@dataclass
class PlacementLog(PassLog):
    """In JSON, the keys of every pass's log and these."""

    tables: list[Placement] = field(default_factory=list)
    memory: int | None = None
    """The recipe's budget for each process."""
    minimum: int = 0
    """The least budget that compiles."""
    resident_bytes: int = 0
    """The most that the tables add to any one process."""
    hit_rate: float | None = None
    """Estimated over all tables and ranks. None without a log."""
    curve: list[Point] = field(default_factory=list)
    """That hit rate against the recipe's `memory`, from `minimum` to all resident. Empty without a log."""
