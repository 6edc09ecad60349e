"""Lookups whose results are only concatenated write them side by side themselves, which saves a copy."""

from __future__ import annotations

from dataclasses import replace
from itertools import groupby

import onnx_ir as ir

from tensorsmith.dialect import embedding_bag
from tensorsmith.graph.builder import Builder, required
from tensorsmith.passes.fuse.editor import Editor
from tensorsmith.passes.fuse.matching import is_op


def fuse(editor: Editor, node: ir.Node) -> bool:
    if not is_op(node, "Concat") or (rank := editor.sizes.rank(node.outputs[0])) is None:
        return False
    parts = [required(node, index) for index in range(len(node.inputs))]
    runs = [(bag, list(run)) for bag, run in groupby(parts, _private_bag)]
    joinable = [(bag, run) for bag, run in runs if bag is not None and len(run) > 1]
    if not joinable or node.attributes["axis"].as_int() not in (-1, rank - 1):
        return False
    _rewrite(editor, node, parts, *joinable[0])
    return True


def _private_bag(value: ir.Value) -> ir.Node | None:
    """The `EmbeddingBag` that gives `value`, if it is read in just one place."""
    node = value.producer()
    private = len(value.uses()) == 1 and not value.is_graph_output()
    return node if node is not None and private and embedding_bag.matches(node) else None


def _rewrite(
    editor: Editor, concat: ir.Node, parts: list[ir.Value], bag: ir.Node, run: list[ir.Value]
) -> None:
    lookups = dict(zip(bag.outputs, embedding_bag.by_output(embedding_bag.read(bag)), strict=True))
    first, *others = (lookup for value in run for lookup in lookups.pop(value))
    apart = [lookup for group in lookups.values() for lookup in group]
    joined, *kept = embedding_bag.write(
        Builder.before(bag), [first, *(replace(each, beside_previous=True) for each in others), *apart]
    )
    start = parts.index(run[0])
    parts[start : start + len(run)] = [joined]
    whole = joined if len(parts) == 1 else Builder.before(concat).Concat(*parts, axis=-1)
    editor.replace(concat.outputs[0], whole)
    for old, new in zip(lookups, kept, strict=True):
        editor.replace(old, new)
