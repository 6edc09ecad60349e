"""Finds the weights that `quantize` may narrow, and their readers."""

from __future__ import annotations

from dataclasses import dataclass, field

import onnx_ir as ir

from tensorsmith.dialect import linear
from tensorsmith.graph.builder import MODULE
from tensorsmith.graph.checking import SMALL_ELEMENTS
from tensorsmith.passes import naming

PRODUCTS = ("MatMul", "Gemm", "Einsum")
RECURRENT = ("LSTM", "GRU", "RNN")
REARRANGING = ("Transpose", "Reshape", "Squeeze", "Unsqueeze", "Slice", "Split", "Concat")


@dataclass
class Layer:
    """One weight and the nodes that use it. It is narrowed once, so that what was tied stays tied."""

    weight: ir.Value
    kind: str
    """What the report counts it among."""
    linears: list[ir.Node] = field(default_factory=list)
    others: list[tuple[ir.Node, int]] = field(default_factory=list)
    """Operators with no narrow form, and the input that takes the weight. They read it widened."""
    modules: list[str] = field(default_factory=list)

    @property
    def name(self) -> str:
        return " + ".join(self.modules)


def find_layers(model: ir.Model, from_onnx: bool) -> list[Layer]:
    layers: dict[ir.Value, Layer] = {}
    for node in model.graph:
        for index, weight in enumerate(node.inputs):
            tensor = None if weight is None else weight.const_value
            if weight is None or tensor is None or tensor.dtype != ir.DataType.FLOAT or not tensor.size:
                continue
            if linear.matches(node) and index == 1:
                layer = layers.setdefault(weight, Layer(weight, "linear layers"))
                layer.kind = "linear layers"
                layer.linears.append(node)
                modules = [part.module for part in linear.read(node).parts]
            elif kind := _kind(node, index, tensor):
                layer = layers.setdefault(weight, Layer(weight, kind))
                layer.others.append((node, index))
                modules = [_module(node, weight, from_onnx)]
            else:
                continue
            layer.modules = list(dict.fromkeys(layer.modules + modules))
    return list(layers.values())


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
