"""All lookups that do not depend on each other become one `EmbeddingBag`, which shares its threads out."""

from __future__ import annotations

import onnx_ir as ir

from tensorsmith.dialect import embedding_bag
from tensorsmith.graph.builder import Builder
from tensorsmith.graph.extraction import reads
from tensorsmith.passes.fuse.editor import Editor, is_read

NAME = "lookups merged"


def merge(editor: Editor) -> None:
    groups = [
        group for group in _match(editor.graph) if len(group) > 1 or not all(map(is_read, group[0].outputs))
    ]
    for group in groups:
        _rewrite(editor, group)
        editor.log.applied[NAME] += len(group)
    if groups:
        # One lookup's ids may be computed after another's rows are first read.
        editor.graph.sort()


def _match(graph: ir.Graph) -> list[list[ir.Node]]:
    """Groups by the most lookups on any path to a node: those with the same count cannot feed each other."""
    depth: dict[ir.Node | None, int] = {}
    groups: dict[int, list[ir.Node]] = {}
    for node in graph:
        depth[node] = max((depth.get(value.producer(), 0) for value in reads(node)), default=0)
        if embedding_bag.matches(node):
            depth[node] += 1
            groups.setdefault(depth[node], []).append(node)
    return list(groups.values())


def _rewrite(editor: Editor, group: list[ir.Node]) -> None:
    wanted = [
        (value, lookups)
        for node in group
        for value, lookups in zip(
            node.outputs, embedding_bag.by_output(embedding_bag.read(node)), strict=True
        )
        if is_read(value)
    ]
    outputs = embedding_bag.write(
        Builder.before(group[0]), [each for _, lookups in wanted for each in lookups]
    )
    for (old, _), new in zip(wanted, outputs, strict=True):
        editor.replace(old, new)
