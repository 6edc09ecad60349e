"""`split.tables`: spreads embedding tables over a group. Each place pools its own rows, and only results travel."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace

import onnx_ir as ir

from tensorsmith.dialect import embedding_bag, weight_rows
from tensorsmith.dialect.embedding_bag import Lookup
from tensorsmith.passes.base import PassLog
from tensorsmith.passes.place_tables.use import Use
from tensorsmith.passes.split.pipeline import BOTH_ENDS
from tensorsmith.passes.split.sizes import filling
from tensorsmith.passes.split.tables.placement import place
from tensorsmith.passes.split.tables.rewriting import keep_rows
from tensorsmith.passes.split.tables.use import measure

__all__ = ["shard_tables"]

ACTION = "sharded table"
TIED = "a layer reads it too, so every rank needs all of it. `tensor` shards a tied table with its layer"


def shard_tables(shards: list[ir.Model], *, use: Mapping[str, Use] | None, log: PassLog) -> list[list[str]]:
    """Changes one leg's equal copies in place, and returns each place's share in words.

    The shards keep the same nodes under the same names. `use` is what `count_use` gives, if there is data.
    """
    readers = _readers(shards[0].graph, log)
    if not readers:
        return [[] for _ in shards]
    tables = zip(measure(list(readers.values()), use or {}), readers.values(), strict=True)
    placement = place([replace(each, filling=filling(own[0].table)) for each, own in tables], len(shards))
    held = dict(zip(readers, placement.held, strict=True))
    shares: list[list[str]] = [[] for _ in shards]
    for table, (lookup, *_) in readers.items():
        whole = range(lookup.rows) in held[table]
        log.applied["table placed whole" if whole else "table sharded by rows"] += 1
        for share, rows in zip(shares, held[table], strict=True):
            if rows:
                part = "" if whole else f"rows {rows[0]:,} to {rows[-1]:,} of "
                share.append(f"{part}table {lookup.name}")
    for number, shard in enumerate(shards):
        keep_rows(shard, held, number)

    def listed(shares: tuple[float, ...]) -> str:
        return ", ".join(f"{share:.0%}" for share in shares)

    log.notes.append(
        f"The ranks hold {listed(placement.size_shares)} of the tables' bytes, and do {listed(placement.load_shares)} "
        f"of their reading, {'by the data' if use else 'as guessed from the shapes of the ids'}."
    )
    return shares


def _readers(graph: ir.Graph, log: PassLog) -> dict[str, list[Lookup]]:
    """The lookups of each table that can be sharded, by its name in the graph."""
    readers: dict[str, list[Lookup]] = {}
    for node in graph:
        if weight_rows.matches(node):
            log.decline(ACTION, weight_rows.read(node).lookup.name, TIED)
        for lookup in embedding_bag.read(node) if embedding_bag.matches(node) else ():
            if _is_tied(lookup.table):
                log.decline(ACTION, lookup.name, TIED)
            elif lookup.rows:
                readers.setdefault(str(lookup.table.name), []).append(lookup)
    return readers


def _is_tied(table: ir.Value) -> bool:
    elsewhere = table.is_graph_output() or BOTH_ENDS in table.metadata_props
    return elsewhere or not all(map(embedding_bag.matches, table.consumers()))
