"""Sorts a graph's values by the inputs that their contents come from."""

from __future__ import annotations

import onnx_ir as ir

from tensorsmith.graph.builder import has_subgraph
from tensorsmith.graph.extraction import reads
from tensorsmith.passes.fuse.matching import is_op
from tensorsmith.passes.fuse.sizes import Sizes
from tensorsmith.passes.fuse.symbols import Size
from tensorsmith.signature import Signature


class Origins:
    """A value that is in neither set owes nothing to any row: it follows from weights, sizes and batchless inputs."""

    def __init__(self, model: ir.Model, signature: Signature) -> None:
        graph, self.sizes, self.batch = model.graph, Sizes(model), signature.batch_name()
        named = {spec.name for spec in signature.inputs if spec.shared}
        batchless = {spec.name for spec in signature.inputs if spec.batch_axis is None and not spec.offsets}
        self.shared = {value for value in graph.inputs if value.name in named}
        self.others = {value for value in graph.inputs if value.name not in named | batchless}
        self.measures: set[ir.Node] = set()
        """The `Shape` nodes that read one of `others` for sizes that hold for the shared inputs too."""
        self.steady: dict[Size, tuple[ir.Value, int]] = {
            size: (value, axis)
            for value in graph.inputs
            for axis, size in enumerate(self.sizes.of(value) or ())
            if size != self.batch
            and any(spec.name == value.name and axis != (spec.batch_axis or 0) for spec in signature.inputs)
        }
        """The sizes that do not change with the number of rows, each with an input and axis that has it."""
        for node in graph:
            contents = [self.sizes.contents(value) for value in node.outputs]
            if not has_subgraph(node) and self.others.isdisjoint(reads(node)):
                self.shared.update(node.outputs if self.shared.intersection(data_of(node)) else ())
            elif is_op(node, "Shape") and contents[0] is not None and all(map(self._is_known, contents[0])):
                self.measures.add(node)
            else:
                self.others.update(node.outputs)

    def _is_known(self, size: Size) -> bool:
        return isinstance(size, int) or size == self.batch or size in self.steady


def data_of(node: ir.Node) -> list[ir.Value]:
    """The inputs whose contents it reads."""
    return [] if is_op(node, "Shape", "Size") else list(filter(None, node.inputs))
