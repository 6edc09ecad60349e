"""Sorts a graph's nodes into those that one leg must run, and those that any leg can run again for itself."""

from __future__ import annotations

import onnx_ir as ir

from tensorsmith.decoder import POOL_OUT
from tensorsmith.dialect import DOMAIN, embedding_bag, experts, linear, weight_rows
from tensorsmith.graph.builder import RANDOM, has_subgraph, required, tensor_of
from tensorsmith.graph.checking import SMALL_ELEMENTS
from tensorsmith.graph.extraction import reads
from tensorsmith.graph.fences import RECURRENT
from tensorsmith.passes.split.sizes import stored_bytes

LAYERS = (linear.OP_TYPE, experts.OP_TYPE, embedding_bag.OP_TYPE, weight_rows.OP_TYPE)
CONVOLUTIONS = ("Conv", "ConvTranspose", "ConvInteger", "QLinearConv")
PRODUCTS = ("MatMul", "Gemm", "Einsum", "MatMulInteger", "QLinearMatMul")
COPIED_BYTES = 64 << 10
"""A node that reads more weights than this is not run twice."""


class Flow:
    """`nodes` are those that run once, in order. Place `p` is just before `nodes[p]`.

    The others depend on nothing but weights and the model's inputs, and are cheap: masks, rotary angles, slots.
    """

    def __init__(self, graph: ir.Graph) -> None:
        self.graph = graph
        self.nodes: list[ir.Node] = []
        self.made: dict[ir.Value, int] = {}
        """For each result of `nodes`, its node's index."""
        self.last_read: dict[ir.Value, int] = {}
        """For those that something reads. The model's outputs are read at the very end."""
        self.constants = {value: [value] for value in graph.initializers.values()}
        """For each value that no input affects, the weights that it comes from."""
        for node in graph:
            operands = reads(node)
            repeatable = not node.op_type.startswith(RANDOM) and self.made.keys().isdisjoint(operands)
            if repeatable and all(value in self.constants for value in operands):
                self.constants |= dict.fromkeys(node.outputs, self.weights(node))
            elif not (repeatable and self._is_cheap(node)):
                self.last_read |= {value: len(self.nodes) for value in operands if value in self.made}
                self.made |= dict.fromkeys(node.outputs, len(self.nodes))
                self.nodes.append(node)
        self.outputs = [value for value in graph.outputs if not is_updated_pool(value)]
        self.last_read |= {value: len(self.nodes) for value in self.outputs if value in self.made}
        self.layers = [index for index, node in enumerate(self.nodes) if self._is_layer(node)]
        """The nodes that apply weights. Each leg has at least one."""

    def crossing(self, place: int) -> list[ir.Value]:
        return [value for value, last in self.last_read.items() if self.made[value] < place <= last]

    def weights(self, node: ir.Node) -> list[ir.Value]:
        return list(dict.fromkeys(each for value in reads(node) for each in self.constants.get(value, ())))

    def tables(self, node: ir.Node) -> list[ir.Value]:
        """The weights in which `node` looks up rows."""
        if embedding_bag.matches(node):
            read = [lookup.table for lookup in embedding_bag.read(node)]
        else:
            read = [required(node, 0)] if node.op_type in ("Gather", weight_rows.OP_TYPE) else []
        return [each for value in read for each in self.constants.get(value, ())]

    def _is_layer(self, node: ir.Node) -> bool:
        if node.domain == DOMAIN:
            return node.op_type in LAYERS
        if node.op_type in (*CONVOLUTIONS, *RECURRENT):
            return True
        weights = self.weights(node)
        if node.op_type in PRODUCTS or node.domain != "" or has_subgraph(node):
            return any(tensor_of(each).size > SMALL_ELEMENTS for each in weights)
        return stored_bytes(self.tables(node)) > COPIED_BYTES

    def _is_cheap(self, node: ir.Node) -> bool:
        plain = node.domain == "" and node.op_type != "Attention" and not has_subgraph(node)
        return plain and not self._is_layer(node) and stored_bytes(self.weights(node)) <= COPIED_BYTES


def is_updated_pool(value: ir.Value) -> bool:
    node = value.producer()
    return node is not None and node.domain == DOMAIN and str(value.name).startswith(POOL_OUT)
