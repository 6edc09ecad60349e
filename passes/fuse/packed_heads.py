"""A `CausalAttention` reads its queries, keys and values in place, where they are cut from one tensor."""

from __future__ import annotations

import itertools
from dataclasses import replace

import onnx_ir as ir

from tensorsmith.dialect import causal_attention
from tensorsmith.graph.builder import Builder, producer, required
from tensorsmith.passes.fuse.editor import Editor, NearMiss
from tensorsmith.passes.fuse.views import columns_of


def fuse(editor: Editor, node: ir.Node) -> bool:
    if not causal_attention.matches(node) or (layer := causal_attention.read(node)).key is None:
        return False
    operands = [required(node, index) for index in range(3)]
    cuts = [producer(value, "Split", "Slice") for value in operands]
    wholes = {required(cut, 0) for cut in cuts if cut}
    if None in cuts or len(wholes) > 1:
        return False
    whole = wholes.pop()
    edges = [0, *itertools.accumulate(layer.shape.widths)]
    wanted = [range(*pair) for pair in itertools.pairwise(edges)]
    if (editor.sizes.of(whole) or ())[-1:] != (edges[-1],) or wanted != [
        columns_of(editor, v) for v in operands
    ]:
        raise NearMiss(
            "the tensor that they are cut from does not hold just queries, keys and values in that order"
        )
    packed = replace(layer, query=whole, key=None, value=None)
    editor.replace(node.outputs[0], causal_attention.write(Builder.before(node), packed))
    return True
