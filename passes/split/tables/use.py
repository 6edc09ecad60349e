"""What each table costs to hold and to read, which is all that sharding balances."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from tensorsmith.dialect.embedding_bag import Lookup
from tensorsmith.graph.builder import tensor_of
from tensorsmith.passes.place_tables.loads import loads
from tensorsmith.passes.place_tables.use import Use
from tensorsmith.passes.split.tables.placement import Table

LINE_BYTES = 64
"""Finding a row costs about as much as reading this much more of it."""


def measure(readers: Sequence[Sequence[Lookup]], use: Mapping[str, Use]) -> list[Table]:
    """A `Table` for each list of one table's lookups."""
    tables = []
    for (lookup, *_), reads in zip(readers, loads(readers, use), strict=True):
        row_bytes = tensor_of(lookup.table).nbytes // lookup.rows
        known = use.get(lookup.name) if reads else None
        tables.append(Table(lookup.rows, row_bytes, reads * (row_bytes + LINE_BYTES), known))
    return tables
