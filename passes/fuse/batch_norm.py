"""A `BatchNormalization` after a `Conv` is folded into its weight, which keeps its name, and its bias."""

from __future__ import annotations

import numpy as np
import onnx_ir as ir

from tensorsmith.graph.builder import producer, required, tensor_of
from tensorsmith.graph.tensors import RowTensor, dims, read_rows
from tensorsmith.passes.fuse.conv_bias import absorb, checked_bias
from tensorsmith.passes.fuse.editor import Editor, NearMiss, other_use
from tensorsmith.passes.fuse.matching import is_op, stored
from tensorsmith.signature import Array


def fuse(editor: Editor, node: ir.Node) -> bool:
    if not is_op(node, "BatchNormalization") or not (conv := producer(node.inputs[0], "Conv")):
        return False
    bias = checked_bias(conv, node)
    _check(conv, node)
    _rewrite(editor, conv, node, bias)
    return True


def _check(conv: ir.Node, norm: ir.Node) -> None:
    if norm.attributes.get_int("training_mode", 0) or any(stored(value) is None for value in norm.inputs[1:]):
        raise NearMiss("its statistics are computed as it runs")
    if other_use(required(conv, 1), [conv]):
        raise NearMiss("the weight of the convolution is shared, and would be stored twice")


def _rewrite(editor: Editor, conv: ir.Node, norm: ir.Node, bias: Array) -> None:
    scale, shift, mean, variance = (
        tensor_of(required(norm, i)).numpy().astype(np.float64) for i in range(1, 5)
    )
    factor = scale / np.sqrt(variance + norm.attributes.get_float("epsilon", 1e-5))
    weight = required(conv, 1)
    source = tensor_of(weight)
    column = factor.reshape(-1, *[1] * (len(source.shape) - 1))

    def rows(start: int, stop: int) -> Array:
        scaled: Array = read_rows(source, start, stop) * column[start:stop]
        return scaled.astype(np.float32)

    weight.const_value = RowTensor(rows, source.dtype, dims(source))
    absorb(editor, conv, norm, (bias - mean) * factor + shift)
