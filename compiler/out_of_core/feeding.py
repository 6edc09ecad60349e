"""Takes the large tables out of a graph. Each run is fed the rows that it looks up, so no table is copied."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np
import onnx_ir as ir

from tensorsmith.compiler.out_of_core import gathered_weights, large
from tensorsmith.dialect import embedding_bag
from tensorsmith.dialect.embedding_bag import Lookup
from tensorsmith.errors import InputError
from tensorsmith.graph.builder import Builder, replace_node, tensor_of
from tensorsmith.graph.checking import prune
from tensorsmith.graph.extraction import behind, extract
from tensorsmith.graph.tensors import take_rows
from tensorsmith.passes.quantize_tables.decoding import decode
from tensorsmith.signature import Array, Batch


@dataclass(frozen=True)
class Feeding:
    graph: ir.Model
    """It has an input of float32 rows for each of `lookups`."""
    ids: ir.Model
    """Gives a flat list of ids for each of `lookups`, from some of the original inputs."""
    lookups: dict[str, Lookup]

    def rows(self, run_ids: Callable[[Batch], Batch], batch: Batch) -> Batch:
        found = run_ids({str(value.name): batch[str(value.name)] for value in self.ids.graph.inputs})
        return {
            name: _look_up(lookup, ids)
            for (name, lookup), ids in zip(self.lookups.items(), found.values(), strict=True)
        }


def without_large_tables(model: ir.Model) -> Feeding | None:
    model = model.clone()
    lookups = {node: embedding_bag.read(node) for node in model.graph if embedding_bag.matches(node)}
    gathered = gathered_weights(model)
    every = [each for group in lookups.values() for each in group]
    tables = set(large({each.table: gathered[each.table].nbytes for each in every if each.table in gathered}))
    # All ids are found in one run before the graph's own, so they cannot depend on a row that is fed.
    tables -= behind([each.ids for each in every if each.table in tables])
    if not tables:
        return None
    fed: dict[str, Lookup] = {}
    wanted: list[ir.Value] = []

    def feed(build: Builder, lookup: Lookup, ids: ir.Value) -> ir.Value:
        ids.type, ids.shape = ir.TensorType(ir.DataType.INT64), ir.Shape([None])
        rows = ir.val(build.fresh("rows"), ir.DataType.FLOAT, ir.Shape([None, lookup.dim]))
        model.graph.inputs.append(rows)
        wanted.append(ids)
        fed[str(rows.name)] = lookup
        return rows

    def define(build: Builder, lookup: Lookup) -> ir.Value:
        fetch = partial(feed, build, lookup) if lookup.table in tables else None
        return embedding_bag.define_lookup(build, lookup, fetch)

    for node in lookups:
        if tables.intersection(node.inputs):
            build, groups = Builder.before(node), embedding_bag.by_output(embedding_bag.read(node))
            replace_node(
                node, [build.Concat(*(define(build, x) for x in group), axis=-1) for group in groups]
            )
    ids = extract(model, [], wanted)
    prune(model)
    return Feeding(model, ids, fed)


def _look_up(lookup: Lookup, ids: Array) -> Array:
    distinct, places = np.unique(ids, return_inverse=True)
    if len(bad := distinct[(distinct < 0) | (distinct >= lookup.rows)]):
        # The definition has moved a negative id down by the number of rows.
        raise InputError(
            f"table {lookup.name!r} got the id {bad[0] + lookup.rows * (bad[0] < 0)}. "
            f"Valid ids are 0 to {lookup.rows - 1} (a table of {lookup.rows} rows)"
        )
    rows: Array = decode(take_rows(tensor_of(lookup.table), distinct), lookup.format, lookup.dim)[places]
    return rows
