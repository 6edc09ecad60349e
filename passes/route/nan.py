"""Makes NaN survive the operators in which ONNX Runtime drops it and PyTorch does not.

A missing feature must reach the logits, or its row would take some head instead of the fallback.
"""

from __future__ import annotations

import numpy as np
import onnx_ir as ir

from tensorsmith.graph.builder import Builder, remove, replace, required

LARGEST = {
    "ReduceMax": "ReduceMax",
    "ReduceMin": "ReduceMax",
    "MaxPool": "MaxPool",
    "GlobalMaxPool": "GlobalMaxPool",
}
"""For each such operator, the one that takes the largest of the same elements."""


def keep_nan(graph: ir.Graph) -> None:
    Builder(graph).share_names()
    for node in tuple(graph.all_nodes()):
        if node.domain == "" and node.op_type in LARGEST:
            x = required(node, 0)
            if x.dtype is not None and x.dtype.is_floating_point():
                _rewrite(node, x, x.dtype)


def _rewrite(node: ir.Node, x: ir.Value, dtype: ir.DataType) -> None:
    build, attributes = Builder.before(node), dict(node.attributes)
    marks = build.Cast(build.IsNaN(x), to=ir.DataType.FLOAT)
    marked = build.node(LARGEST[node.op_type], [marks, *node.inputs[1:]], attributes).outputs[0]
    spoiled = build.Greater(marked, build.constant(0, np.float32))
    values, *indices = build.node(node.op_type, node.inputs, attributes, outputs=len(node.outputs)).outputs
    kept = build.Where(spoiled, build.constant(np.nan, dtype.numpy()), values)
    for old, new in zip(node.outputs, (kept, *indices), strict=True):
        replace(old, new)
    remove(node)
