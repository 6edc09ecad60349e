"""A constant added to each channel of a `Conv` becomes its bias."""

from __future__ import annotations

import numpy as np
import onnx_ir as ir

from tensorsmith.graph.builder import Builder, operand, required, tensor_of
from tensorsmith.graph.tensors import dims
from tensorsmith.passes.fuse.editor import Editor, NearMiss, require_float32, require_private
from tensorsmith.passes.fuse.matching import is_op, partner, readers, stored
from tensorsmith.signature import Array


def fuse(editor: Editor, node: ir.Node) -> bool:
    if not is_op(node, "Conv"):
        return False
    y = node.outputs[0]
    if (
        add := next((each for each in readers(y, "Add") if stored(partner(each, y)) is not None), None)
    ) is None:
        return False
    bias, added = checked_bias(node, add), tensor_of(partner(add, y))
    rank = len(tensor_of(required(node, 1)).shape)
    shape = (1,) * (rank - len(added.shape)) + dims(added)
    if shape not in ((1,) * rank, (1, len(bias)) + (1,) * (rank - 2)):
        raise NearMiss("what is added is not one number for each channel")
    absorb(editor, node, add, bias + added.numpy().reshape(-1))
    return True


def checked_bias(conv: ir.Node, follower: ir.Node) -> Array:
    """The bias of `conv` in float64, or zeros. Declines unless `follower` can be folded into it."""
    require_float32(conv.outputs[0])
    require_private([conv, follower], follower.outputs[0])
    if any(value is not None and stored(value) is None for value in conv.inputs[1:]):
        raise NearMiss("the weights of the convolution are computed as it runs")
    bias, channels = operand(conv, 2), dims(tensor_of(required(conv, 1)))[0]
    return np.zeros(channels) if bias is None else tensor_of(bias).numpy().astype(np.float64)


def absorb(editor: Editor, conv: ir.Node, follower: ir.Node, bias: Array) -> None:
    """Gives `conv` a new bias and the place of `follower`."""
    conv.resize_inputs(3)
    conv.replace_input_with(2, Builder(editor.graph).weight("bias", ir.Tensor(bias.astype(np.float32))))
    editor.replace(follower.outputs[0], conv.outputs[0])
