"""Parts an `EmbeddingBag` into the lookups that shared inputs decide and the others."""

from __future__ import annotations

from dataclasses import replace
from itertools import groupby

import onnx_ir as ir

from tensorsmith.dialect import embedding_bag
from tensorsmith.dialect.embedding_bag import Lookup
from tensorsmith.graph.builder import Builder, remove, replace_node
from tensorsmith.graph.builder import replace as replace_value
from tensorsmith.passes.fuse.matching import is_op
from tensorsmith.passes.less_work.sharing.origins import Origins


def part_lookups(node: ir.Node, origins: Origins) -> bool:
    def is_other(lookup: Lookup) -> bool:
        return not origins.others.isdisjoint([lookup.ids, lookup.offsets, lookup.weights])

    lookups = embedding_bag.read(node)
    if not any(map(is_other, lookups)) or not any(
        each.ids in origins.shared and not is_other(each) for each in lookups
    ):
        return False
    # Each output is some runs of lookups side by side. A run is all of one kind.
    runs = [
        [(kind, list(run)) for kind, run in groupby(group, is_other)]
        for group in embedding_bag.by_output(lookups)
    ]
    build, results = Builder.before(node), {}
    for wanted in (False, True):
        chosen = [run for group in runs for kind, run in group if kind == wanted]
        flat = [replace(each, beside_previous=place > 0) for run in chosen for place, each in enumerate(run)]
        results[wanted] = iter(embedding_bag.write(build, flat))
    for old, group in zip(node.outputs, runs, strict=True):
        _join(build, old, [next(results[kind]) for kind, _ in group])
    remove(node)
    return True


def _join(build: Builder, old: ir.Value, pieces: list[ir.Value]) -> None:
    """Where `old` is only concatenated with more, its pieces join that concatenation, which saves a copy."""
    reader, index = next(iter(old.uses()), (None, 0))
    last = (-1, len(old.shape) - 1 if old.shape else -1)
    if (
        reader is not None
        and len(old.uses()) == 1
        and not old.is_graph_output()
        and reader.graph is build.graph
        and is_op(reader, "Concat")
        and reader.attributes.get_int("axis") in last
    ):
        inputs = [*reader.inputs[:index], *pieces, *reader.inputs[index + 1 :]]
        replace_node(reader, [Builder.before(reader).Concat(*inputs, axis=-1)])
    else:
        replace_value(old, pieces[0] if len(pieces) == 1 else build.Concat(*pieces, axis=-1))
