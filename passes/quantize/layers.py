"""Finds the weights that `quantize` may narrow, and their readers."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field

import onnx_ir as ir

from tensorsmith.dialect import embedding_bag, experts, linear
from tensorsmith.graph.builder import MODULE, tensor_of
from tensorsmith.graph.checking import SMALL_ELEMENTS
from tensorsmith.graph.fences import RECURRENT
from tensorsmith.graph.tensors import dims, map_rows
from tensorsmith.passes import naming

PRODUCTS = ("MatMul", "Gemm", "Einsum")
REARRANGING = ("Transpose", "Reshape", "Squeeze", "Unsqueeze", "Slice", "Split", "Concat")
LINEAR_LAYERS, EXPERT_STACKS = "linear layers", "stacks of experts"
WAS_TIED = "tensorsmith.was_tied"
"""The key in a weight's `metadata_props` which says that its table has been given a copy of its own."""


@dataclass
class Layer:
    """One weight and the nodes that use it. It is narrowed once, so that what was tied stays tied."""

    weight: ir.Value
    kind: str
    """What the report counts it among."""
    modules: list[str] = field(default_factory=list)
    others: list[tuple[ir.Node, int]] = field(default_factory=list)
    """Operators with no narrow form, and the input that takes the weight. They read it widened."""

    @property
    def name(self) -> str:
        return " + ".join(self.modules)

    @property
    def key(self) -> str:
        """The same in every copy and every part of the graph."""
        return str(self.weight.name)

    @property
    def linears(self) -> list[ir.Node]:
        return [node for node, index in self.weight.uses() if linear.matches(node) and index == 1]

    @property
    def mixtures(self) -> list[ir.Node]:
        return list(filter(experts.matches, self.weight.consumers()))

    @property
    def lookups(self) -> list[ir.Node]:
        """The nodes that use the weight as a table."""
        nodes = filter(embedding_bag.matches, self.weight.consumers())
        return [node for node in nodes if any(each.table is self.weight for each in embedding_bag.read(node))]

    @property
    def tied(self) -> bool:
        return bool(self.lookups) or WAS_TIED in self.weight.metadata_props

    @property
    def matrix(self) -> ir.TensorProtocol:
        """The weight as `[outputs, inputs]`."""
        tensor = tensor_of(self.weight)
        inputs = tensor.size // dims(tensor)[0]
        return map_rows(tensor, lambda rows: rows.reshape(len(rows), inputs), tensor.dtype, [inputs])


def find_layers(graph: ir.Graph, from_onnx: bool) -> list[Layer]:
    layers: dict[ir.Value, Layer] = {}
    for node in graph:
        for index, weight, tensor in _float_weights(node):
            if linear.matches(node) and index == 1:
                layer = layers.setdefault(weight, Layer(weight, LINEAR_LAYERS))
                layer.kind = LINEAR_LAYERS
                modules = [part.module for part in linear.read(node).parts]
            elif experts.matches(node):
                mixture = experts.read(node)
                if weight not in (mixture.gate_up.weight, mixture.down.weight):
                    continue
                layer = layers.setdefault(weight, Layer(weight, EXPERT_STACKS))
                modules = [mixture.module]
            elif kind := _kind(node, index, tensor):
                layer = layers.setdefault(weight, Layer(weight, kind))
                layer.others.append((node, index))
                modules = [_module(node, weight, from_onnx)]
            else:
                continue
            layer.modules = list(dict.fromkeys(layer.modules + modules))
    return list(layers.values())


def _float_weights(node: ir.Node) -> Iterator[tuple[int, ir.Value, ir.TensorProtocol]]:
    for index, weight in enumerate(node.inputs):
        tensor = None if weight is None else weight.const_value
        if weight is not None and tensor is not None and tensor.dtype == ir.DataType.FLOAT and tensor.size:
            yield index, weight, tensor


def _kind(node: ir.Node, index: int, tensor: ir.TensorProtocol) -> str | None:
    """What `tensor` is a weight of, as input `index` of `node` or once `node` has rearranged it."""
    if node.domain != "":
        return None
    if node.op_type in ("Conv", "ConvTranspose") and index == 1:
        return "convolutions"
    if node.op_type in RECURRENT and index in (1, 2):
        return "recurrent weights"
    # A small factor is more likely a formula's, such as rotary frequencies, than learned.
    if len(tensor.shape) < 2 or tensor.size <= SMALL_ELEMENTS:
        return None
    if node.op_type in PRODUCTS and (index < 2 or node.op_type != "Gemm"):
        return "other products"
    if node.op_type in REARRANGING and not any(value.is_graph_output() for value in node.outputs):
        kinds = {_kind(use.node, use.idx, tensor) for value in node.outputs for use in value.uses()}
        return kinds.pop() if len(kinds) == 1 else None
    return None


def _module(node: ir.Node, weight: ir.Value, from_onnx: bool) -> str:
    name = naming.module_of(weight.name or "", from_onnx)
    # PyTorch's exporter rearranges a recurrent layer's weights, and the result has no name of the model's.
    if not from_onnx and node.op_type in RECURRENT:
        return node.metadata_props.get(MODULE) or name
    return name
