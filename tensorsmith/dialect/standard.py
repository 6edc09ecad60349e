"""Rewrites the dialect into standard ONNX, which is what each of its operators means."""

from __future__ import annotations

from collections.abc import Callable

import onnx_ir as ir

from tensorsmith.dialect import (
    DOMAIN,
    VERSION,
    causal_attention,
    collectives,
    dequantize,
    distinct_rows,
    embedding_bag,
    experts,
    grouped_lora,
    linear,
    packed_attention,
    paged_attention,
    route,
    swiglu,
    weight_rows,
)
from tensorsmith.graph.builder import Builder, replace_node
from tensorsmith.graph.checking import prune

DEFINITIONS: dict[str, Callable[[Builder, ir.Node], list[ir.Value]]] = {
    causal_attention.OP_TYPE: causal_attention.define,
    dequantize.OP_TYPE: dequantize.define,
    distinct_rows.OP_TYPE: distinct_rows.define,
    embedding_bag.OP_TYPE: embedding_bag.define,
    experts.OP_TYPE: experts.define,
    grouped_lora.OP_TYPE: grouped_lora.define,
    linear.OP_TYPE: linear.define,
    packed_attention.OP_TYPE: packed_attention.define,
    paged_attention.OP_TYPE: paged_attention.define,
    route.OP_TYPE: route.define,
    swiglu.OP_TYPE: swiglu.define,
    weight_rows.OP_TYPE: weight_rows.define,
}


def lower(model: ir.Model, keep: Callable[[ir.Node], bool] = lambda node: False) -> ir.Model:
    """A copy of `model` in which only the dialect nodes that `keep` accepts remain.

    Collectives remain too, since one graph cannot define them: a target runs them, or cuts the graph at each.
    The dialect stands in the main graph only, never in the body of a `Loop` or an `If`.
    """
    model = model.clone()
    build = Builder(model.graph)
    for node in tuple(model.graph):
        if node.domain == DOMAIN and not keep(node) and not collectives.matches(node):
            build.anchor = node
            replace_node(node, DEFINITIONS[node.op_type](build, node))
    model.opset_imports.pop(DOMAIN, None)
    if any(node.domain == DOMAIN for node in model.graph):
        model.opset_imports[DOMAIN] = VERSION
    prune(model)
    return model
