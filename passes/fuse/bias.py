"""A constant added to every row of a `Linear` becomes its bias."""

from __future__ import annotations

import dataclasses

import numpy as np
import onnx_ir as ir

from tensorsmith.dialect import linear
from tensorsmith.graph.builder import tensor_of
from tensorsmith.passes.fuse.editor import Editor, require_private
from tensorsmith.passes.fuse.matching import LARGEST_VECTOR, partner, readers, stored


def fuse(editor: Editor, node: ir.Node) -> bool:
    if (add := match(editor, node)) is None:
        return False
    require_private([node, add], add.outputs[0])
    _rewrite(editor, node, add)
    return True


def match(editor: Editor, node: ir.Node) -> ir.Node | None:
    if not linear.matches(node):
        return None
    layer, y = linear.read(node), node.outputs[0]
    if layer.activation != "none" or layer.residual is not None:
        return None
    for add in readers(y, "Add"):
        tensor = stored(partner(add, y))
        if tensor is None or tensor.size > LARGEST_VECTOR or len(tensor.shape) > (editor.sizes.rank(y) or 1):
            continue
        if tensor.size == 1 or tensor.size == tensor.shape[-1] == layer.columns:
            return add
    return None


def _rewrite(editor: Editor, node: ir.Node, add: ir.Node) -> None:
    layer, bias = linear.read(node), partner(add, node.outputs[0])
    if layer.bias is not None or editor.sizes.of(bias) != (layer.columns,):
        total = np.zeros(layer.columns, np.float32) + tensor_of(bias).numpy().reshape(-1)
        if layer.bias is not None:
            total += tensor_of(layer.bias).numpy()
        bias = editor.before(add.outputs[0]).weight(str(bias.name), ir.Tensor(total))
    editor.replace_with_layer(add.outputs[0], dataclasses.replace(layer, bias=bias), node)
