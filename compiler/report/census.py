"""Counts the bytes of each layer and table in a graph, under the names that the lossy passes give them."""

from __future__ import annotations

from collections import Counter

import onnx_ir as ir

from tensorsmith.dialect import embedding_bag
from tensorsmith.graph.builder import tensor_of
from tensorsmith.passes.quantize.layers import find_layers


def weight_sizes(model: ir.Model, *, from_onnx: bool) -> dict[str, int]:
    """A table that is also a layer's weight counts once, as the layer."""
    names = {layer.weight: layer.name for layer in find_layers(model.graph, from_onnx)}
    for node in filter(embedding_bag.matches, model.graph):
        for lookup in embedding_bag.read(node):
            if lookup.table.const_value is not None:
                names.setdefault(lookup.table, lookup.name)
    sizes: Counter[str] = Counter()
    for weight, name in names.items():
        sizes[name] += tensor_of(weight).nbytes
    return dict(sizes)
