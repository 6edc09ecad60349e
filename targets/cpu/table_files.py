"""Moves each placed or `by_use` table out of the graph, to a table file that its lookups name by number."""

from __future__ import annotations

from dataclasses import replace
from pathlib import Path

import numpy as np
import onnx_ir as ir

from tensorsmith.artifact import TABLE_SUFFIX
from tensorsmith.artifact.manifest import TableFileRecord
from tensorsmith.artifact.table_file.writing import write
from tensorsmith.dialect import embedding_bag
from tensorsmith.dialect.embedding_bag import Lookup
from tensorsmith.dialect.table_layout import layout_of
from tensorsmith.graph.builder import Builder, replace_node, tensor_of
from tensorsmith.graph.checking import prune
from tensorsmith.progress import Advance

Taken = list[tuple[Lookup, ir.TensorProtocol]]
"""By number, each table's first lookup and its rows."""


def take_out(model: ir.Model) -> Taken:
    taken: Taken = []
    stand_ins: dict[ir.Value, tuple[int, ir.Value]] = {}

    def stored(build: Builder, lookup: Lookup) -> Lookup:
        if not _has_file(lookup):
            return lookup
        if lookup.table not in stand_ins:
            no_columns = ir.tensor(np.empty((lookup.held_rows, 0), np.uint8))
            stand_ins[lookup.table] = len(taken), build.weight(f"{lookup.table.name}.stored", no_columns)
            taken.append((lookup, tensor_of(lookup.table)))
        number, stand_in = stand_ins[lookup.table]
        return replace(lookup, table=stand_in, stored=number)

    for node in [node for node in model.graph if embedding_bag.matches(node)]:
        if any(map(_has_file, lookups := embedding_bag.read(node))):
            build = Builder.before(node)
            replace_node(node, embedding_bag.write(build, [stored(build, each) for each in lookups]))
    if taken:
        prune(model)
    return taken


def write_all(taken: Taken, folder: Path, advance: Advance) -> list[TableFileRecord]:
    return [
        write(table, lookup.format, lookup.dim, lookup.name, folder / f"{number}{TABLE_SUFFIX}", advance)
        for number, (lookup, table) in enumerate(taken)
    ]


def _has_file(lookup: Lookup) -> bool:
    return lookup.format == "by_use" or layout_of(lookup.table) is not None
