"""Runs a small part of a graph on chosen values, for folding it or for finding out what it computes."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np
import onnx_ir as ir

from tensorsmith.passes.fuse.matching import stored
from tensorsmith.signature import Array


def run_node(node: ir.Node, feeds: Mapping[ir.Value, Array | None], opset: int) -> list[Array] | None:
    """None if ONNX's reference implementation cannot run it on `feeds`."""
    from onnx.reference import ReferenceEvaluator  # Slow to import.

    try:
        with np.errstate(all="ignore"):
            evaluator = ReferenceEvaluator(ir.serde.serialize_node(node), opsets={"": opset})
            named = {str(value.name): array for value, array in feeds.items()}
            return [np.array(each, order="C") for each in evaluator.run(None, named)]
    except (ArithmeticError, LookupError, RuntimeError, TypeError, ValueError):
        return None


def compute(value: ir.Value, known: dict[ir.Value, Array], opset: int) -> Array | None:
    """`value`, if standard operators give it from constants and from `known`, which gains what is found."""
    if value in known:
        return known[value]
    if (tensor := stored(value)) is not None:
        return tensor.numpy()
    if (node := value.producer()) is None or node.domain != "":
        return None
    feeds = {}
    for each in filter(None, node.inputs):
        if (array := compute(each, known, opset)) is None:
            return None
        feeds[each] = array
    if (arrays := run_node(node, feeds, opset)) is None:
        return None
    known.update(zip(node.outputs, arrays, strict=False))
    return known.get(value)
