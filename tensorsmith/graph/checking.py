"""Keeps a graph sound without reading its weights: pruning, shape inference and ONNX's own checker."""

from __future__ import annotations

import onnx
import onnx_ir as ir
from onnx_ir.passes.common import RemoveUnusedNodesPass

SMALL_ELEMENTS = 256
"""Constants up to this size may be shapes or axes, whose values inference needs."""


def prune(model: ir.Model) -> None:
    """Drops the nodes and weights that no output depends on."""
    # onnx-ir would leave a dropped Loop's or If's body among the readers of outer values, keeping them alive.
    for graph in reversed(tuple(model.graphs())):
        for node in reversed(graph):
            if not any(value.uses() or value.is_graph_output() for value in node.outputs):
                for attribute in node.attributes.values():
                    if attribute.type == ir.AttributeType.GRAPH:
                        for inner in attribute.as_graph().all_nodes():
                            inner.resize_inputs(0)
                graph.remove(node, safe=True)
    RemoveUnusedNodesPass()(model)


def skeleton(model: ir.Model) -> onnx.ModelProto:
    """`model` with its large weights declared as inputs, small enough for any of ONNX's own tools."""
    copy = model.clone()
    for name, value in tuple(copy.graph.initializers.items()):
        tensor = value.const_value
        if tensor is not None and tensor.size > SMALL_ELEMENTS:
            del copy.graph.initializers[name]
            value.const_value, value.dtype, value.shape = None, tensor.dtype, ir.Shape(tensor.shape.numpy())
            if not value.is_graph_input():
                copy.graph.inputs.append(value)
    for node in copy.graph:
        copy.opset_imports.setdefault(node.domain, 1)
    return ir.serde.serialize_model(copy)


def infer_shapes(model: ir.Model) -> None:
    """Fills in the types and sizes that standard operators imply. What is already known stays."""
    inferred = onnx.shape_inference.infer_shapes(skeleton(model), data_prop=True).graph
    found = {info.name: info.type for info in (*inferred.value_info, *inferred.output)}
    for node in model.graph:
        for value in node.outputs:
            if value.name not in found:
                continue
            value.type = value.type or ir.serde.deserialize_type_proto_for_type(found[value.name])
            shape = ir.serde.deserialize_type_proto_for_shape(found[value.name])
            if shape is not None:
                value.shape = _merge(value.shape, shape)


def _merge(known: ir.Shape | None, inferred: ir.Shape) -> ir.Shape:
    # Inference numbers its unknown sizes afresh on each run, so such a name must not be kept.
    sizes = [None if str(size).startswith("unk__") else size for size in inferred.dims]
    if known is not None and len(known) == len(sizes):
        sizes = [
            new if isinstance(new, int) or known.is_unknown_dim(axis) else known[axis]
            for axis, new in enumerate(sizes)
        ]
    return ir.Shape(sizes)


def check(model: ir.Model) -> None:
    """Raises ONNX's `ValidationError` or `InferenceError` if `model` is not well formed."""
    onnx.checker.check_model(skeleton(model), full_check=True)
