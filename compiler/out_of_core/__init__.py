"""Runs models whose tables must stay in their files, and decides which tables those are."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TypeVar

import onnx_ir as ir

from tensorsmith.dialect import embedding_bag

SMALLEST_BYTES = 1 << 20
TOGETHER_BYTES = 128 << 20

Key = TypeVar("Key")


def large(sizes: Mapping[Key, int]) -> list[Key]:
    """Of tables with these sizes in bytes: all but the small ones, once they add up to much."""
    chosen = [key for key, size in sizes.items() if size >= SMALLEST_BYTES]
    return chosen if sum(sizes[key] for key in chosen) > TOGETHER_BYTES else []


def gathered_weights(model: ir.Model) -> dict[ir.Value, ir.TensorProtocol]:
    """The weights of which a run reads only some rows."""
    return {
        value: value.const_value
        for graph in model.graphs()
        for value in graph.initializers.values()
        if value.const_value is not None and _only_gathered(value)
    }


def _only_gathered(value: ir.Value) -> bool:
    def gathers(node: ir.Node, position: int) -> bool:
        if node.op_type == "Identity":
            return _only_gathered(node.outputs[0])
        if node.op_type in ("Gather", "GatherND"):
            return position == 0 and node.attributes.get_int("axis", 0) in (0, -2)
        return (
            embedding_bag.matches(node)
            or node.op_type in ("Shape", "Size")
            or (node.op_type, position) == ("CastLike", 1)
        )

    return not value.is_graph_output() and all(gathers(*use) for use in value.uses())
