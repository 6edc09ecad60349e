"""Computes what follows from some inputs alone once for each run of rows in which they are equal."""

from __future__ import annotations

import onnx_ir as ir

from tensorsmith.dialect import DOMAIN, VERSION, embedding_bag
from tensorsmith.graph.builder import Builder, has_subgraph, remove, replace
from tensorsmith.graph.checking import prune
from tensorsmith.passes.adapt.ownership import Ownership
from tensorsmith.passes.base import Pass
from tensorsmith.passes.fuse.editor import is_read, place
from tensorsmith.passes.fuse.matching import is_op
from tensorsmith.passes.less_work.sharing.lookups import part_lookups
from tensorsmith.passes.less_work.sharing.origins import Origins, data_of
from tensorsmith.passes.less_work.sharing.twins import Twins
from tensorsmith.signature import Signature

COSTLY = ("Attention", "Conv", "ConvTranspose", "Einsum", "Gemm", "MatMul", "GRU", "LSTM", "RNN")
ONCE = "result computed once"


class ShareInputs(Pass):
    """The inputs are those that `signature` marks as `shared`. Its rows must be independent.

    The runs are found as the engine runs, so rows that differ still get their own answers.
    """

    name = "share_inputs"

    def __init__(self, signature: Signature) -> None:
        super().__init__()
        self.signature = signature

    def rewrite(self, model: ir.Model) -> None:
        graph, specs = model.graph, [spec for spec in self.signature.inputs if spec.shared]
        prune(model)
        origins = Origins(model, self.signature)
        for node in tuple(filter(embedding_bag.matches, graph)):
            if part_lookups(node, origins):
                origins = Origins(model, self.signature)
        ownership, nodes = Ownership(model, origins.batch), tuple(graph)
        costly: set[ir.Value] = set()
        for node in nodes:
            if node.domain == DOMAIN or is_op(node, *COSTLY) or costly.intersection(data_of(node)):
                costly |= origins.shared.intersection(node.outputs)

        twins = Twins(graph, specs, origins)
        # From the outputs backwards, so that as much as possible lies before each result that is spread.
        for node in reversed(nodes):
            for value in [each for each in node.outputs if each in costly and is_read(each)]:
                if (axis := ownership.plain_axis(value)) is None:
                    self.log.decline(ONCE, place(node), "its rows cannot be traced to those of the batch")
                    continue
                once = twins.of(value)
                replace(value, Builder.before(node).Gather(once, twins.owners, axis=axis))
                self.log.applied[ONCE] += 1
            if not any(map(is_read, node.outputs)) and not has_subgraph(node):
                remove(node)
        graph.sort()
        prune(model)
        model.opset_imports[DOMAIN] = VERSION
        if twins.layers:
            self.log.notes.append(f"Computed once for each run of equal rows: {', '.join(twins.layers)}")
        for spec, value in zip(specs, twins.distinct, strict=True):
            if not value.uses():
                self.log.decline(ONCE, spec.name, "no table or layer reads it before it meets another input")
