"""Runs the small rewrites that each replace one node, in the graph's order, until none applies."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import onnx_ir as ir

from tensorsmith.passes.fuse import folding, no_ops, views
from tensorsmith.passes.fuse.duplicates import Duplicates
from tensorsmith.passes.fuse.editor import Editor, is_read
from tensorsmith.passes.fuse.matching import is_op
from tensorsmith.passes.fuse.measures import Measures

Rule = Callable[[Editor, ir.Node], Sequence[ir.Value] | None]
"""Gives the values that replace a node's outputs, or None."""


def clean_up(editor: Editor) -> None:
    while _sweep(editor):
        pass


def _sweep(editor: Editor) -> bool:
    rules: tuple[tuple[str, Rule], ...] = (
        ("constant folded", folding.fold),
        ("no-op removed", no_ops.bypass),
        ("CastLike made a Cast", no_ops.fix_cast),
        ("transposes joined", views.join_transposes),
        ("reshape simplified", views.simplify_reshape),
        ("size read at its source", Measures(editor).redirect),
        ("common subexpression", Duplicates().find),
    )
    changed = False
    for node in tuple(editor.graph):
        if node.graph is None or _names_an_output(node):
            continue
        # Asking in order keeps the recursion of both questions shallow.
        for value in node.outputs:
            editor.sizes.contents(value)
        for name, rule in rules:
            if (results := rule(editor, node)) is not None:
                for old, new in [
                    pair for pair in zip(node.outputs, results, strict=False) if is_read(pair[0])
                ]:
                    editor.replace(old, new)
                editor.log.applied[name] += 1
                changed = True
                break
    return changed


def _names_an_output(node: ir.Node) -> bool:
    """An `Identity` must stay where it gives an input, a weight or another output a second name."""
    if not is_op(node, "Identity") or not node.outputs[0].is_graph_output():
        return False
    source = node.inputs[0]
    return source is None or source.producer() is None or source.is_graph_output()
