"""A tensor of the same shape added to a `Linear`'s result becomes its residual."""

from __future__ import annotations

import dataclasses

import onnx_ir as ir

from tensorsmith.dialect import linear
from tensorsmith.passes.fuse import bias
from tensorsmith.passes.fuse.editor import Editor, NearMiss, require_private
from tensorsmith.passes.fuse.matching import partner, readers


def fuse(editor: Editor, node: ir.Node) -> bool:
    if not linear.matches(node) or (layer := linear.read(node)).residual is not None:
        return False
    # A bias that is still there has been declined, with its own reason.
    if not (adds := readers(node.outputs[0], "Add")) or bias.match(editor, node):
        return False
    add, other = adds[0], partner(adds[0], node.outputs[0])
    _check(editor, node, add, other)
    # The layer moves down to the Add, where both operands exist. Nothing else reads it, so no cycle can form.
    editor.replace_with_layer(add.outputs[0], dataclasses.replace(layer, residual=other), node)
    return True


def _check(editor: Editor, node: ir.Node, add: ir.Node, other: ir.Value) -> None:
    require_private([node, add], add.outputs[0])
    if other is node.outputs[0]:
        raise NearMiss("its result is added to itself")
    if not editor.sizes.same(node.outputs[0], other):
        raise NearMiss("what is added to it is broadcast, or is not known to have the same shape")
