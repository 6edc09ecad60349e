"""Finds the dialect's operators in a standard graph: linear layers, and in ONNX files lookups and bags."""

from __future__ import annotations

import onnx_ir as ir

from tensorsmith.graph.checking import infer_shapes, prune
from tensorsmith.passes.base import Pass
from tensorsmith.passes.recognise.bags import recognise_bags
from tensorsmith.passes.recognise.linear import recognise_linears
from tensorsmith.passes.recognise.lookups import recognise_lookups
from tensorsmith.passes.recognise.weights import Weights

__all__ = ["Recognise"]


class Recognise(Pass):
    """With `from_onnx`, tables are looked for too, and everything is named by its initializer."""

    name = "recognise"

    def __init__(self, *, from_onnx: bool) -> None:
        super().__init__()
        self.from_onnx = from_onnx

    def rewrite(self, model: ir.Model) -> None:
        prune(model)
        weights = Weights(model.graph)
        if self.from_onnx:
            infer_shapes(model)
            recognise_bags(model, self.log, weights)
            prune(model)
            infer_shapes(model)
            recognise_lookups(model, self.log, weights)
        recognise_linears(model, self.log, self.from_onnx, weights)
        prune(model)
        infer_shapes(model)
