"""A lookup whose rows are summed, averaged or maximised over the ids' last axis becomes a bag."""

from __future__ import annotations

import dataclasses
from dataclasses import dataclass

import onnx_ir as ir

from tensorsmith.dialect import embedding_bag
from tensorsmith.dialect.embedding_bag import Lookup, Pooling
from tensorsmith.graph.builder import Builder, producer, required
from tensorsmith.passes.fuse.editor import Editor, NearMiss, keep_module, other_use
from tensorsmith.passes.fuse.matching import either_order, is_op, reduced_axes

POOLINGS: dict[str, Pooling] = {"ReduceSum": "sum", "ReduceMean": "mean", "ReduceMax": "max"}


@dataclass(frozen=True)
class Match:
    node: ir.Node
    lookup: Lookup
    rows: ir.Value
    weights: ir.Value | None = None


def fuse(editor: Editor, node: ir.Node) -> bool:
    if not is_op(node, *POOLINGS) or (found := _match(required(node, 0))) is None:
        return False
    _rewrite(editor, node, found, _check(editor, node, found))
    return True


def _match(reduced: ir.Value) -> Match | None:
    product = producer(reduced, "Mul")
    for rows, weights in either_order(product) if product else [(reduced, None)]:
        node = rows.producer()
        if node and embedding_bag.matches(node):
            lookup, *beside = embedding_bag.by_output(embedding_bag.read(node))[node.outputs.index(rows)]
            if lookup.pooling == "none" and not beside:
                return Match(node, lookup, rows, weights)
    return None


def _check(editor: Editor, reduce: ir.Node, found: Match) -> int:
    """Gives the axis that is pooled."""
    ids, reduced = editor.sizes.of(found.lookup.ids), required(reduce, 0)
    if not ids or reduced_axes(reduce, len(ids) + 1) != [len(ids) - 1]:
        raise NearMiss(f"the rows of {found.lookup.name} are reduced over another axis than the ids' last")
    if use := other_use(reduced, [reduce]) or other_use(found.rows, [producer(reduced, "Mul") or reduce]):
        raise NearMiss(f"what is looked up in {found.lookup.name} {use}")
    if found.weights is not None:
        if reduce.op_type != "ReduceSum":
            raise NearMiss("only a sum can have a weight for each id")
        if editor.sizes.of(found.weights) != (*ids, 1) or found.weights is found.rows:
            raise NearMiss(
                f"the rows of {found.lookup.name} are multiplied by other than one weight for each id"
            )
    # PyTorch refuses the maximum of nothing, so there a bag's zero takes no answer's place.
    if reduce.op_type == "ReduceMax" and editor.from_onnx and (isinstance(ids[-1], str) or ids[-1] == 0):
        raise NearMiss(
            "the axis may be empty, and then ReduceMax gives minus infinity where a bag gives zero"
        )
    return len(ids) - 1


def _rewrite(editor: Editor, reduce: ir.Node, found: Match, axis: int) -> None:
    build = Builder.before(reduce)
    weights = None if found.weights is None else build.Squeeze(found.weights, build.ints(axis + 1))
    # A plain lookup gives the padding id's row like any other, so the bag must count it too.
    bag = dataclasses.replace(found.lookup, pooling=POOLINGS[reduce.op_type], weights=weights, padding=-1)
    (y,) = embedding_bag.write(build, [bag])
    keep_module(found.node, y)
    if reduce.attributes.get_int("keepdims", 1):
        y = build.Unsqueeze(y, build.ints(axis))
    editor.replace(reduce.outputs[0], y)
