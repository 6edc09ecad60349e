"""`Experts`: a mixture of gated two-layer networks, of which each token runs only those chosen for it.

    y[t] = sum over j of shares[t, j] * down[e](activation(gate[e] x[t]) * up[e] x[t]),  where e = chosen[t, j]

Its inputs are `x, chosen, shares`, and then `weight, scales?, input_scale?` for `gate_up` and for `down`.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal, cast

import onnx_ir as ir

from tensorsmith.dialect import DOMAIN
from tensorsmith.dialect.linear import InputPrecision
from tensorsmith.dialect.weight_formats import WeightFormat
from tensorsmith.graph.builder import Builder, Operand, operand, required

OP_TYPE = "Experts"

Gating = Literal["silu", "gelu", "gelu_tanh", "relu"]
STACKS = ("gate_up", "down")


@dataclass(frozen=True)
class Stack:
    """One layer of every expert: their `[outputs, inputs]` matrices, one under another, in a weight format."""

    weight: ir.Value
    format: WeightFormat = "fp32"
    scales: Operand = None
    block_size: int = 0
    input_scale: Operand = None
    """A constant `[experts, inputs]` that each expert's matrix has been divided by."""
    input_precision: InputPrecision = "float"


@dataclass(frozen=True)
class Experts:
    x: ir.Value
    """float32 [tokens, features], which is also the output's shape."""
    chosen: ir.Value
    """int64 [tokens, k]."""
    shares: ir.Value
    """float32 [tokens, k]."""
    gate_up: Stack
    """`[experts * 2 * hidden, features]`. An expert's gate rows come before its up rows."""
    down: Stack
    """`[experts * features, hidden]`."""
    experts: int
    features: int
    hidden: int
    activation: Gating
    module: str


def matches(node: ir.Node) -> bool:
    return node.domain == DOMAIN and node.op_type == OP_TYPE


def read(node: ir.Node) -> Experts:
    attributes = node.attributes

    def stack(name: str, first: int) -> Stack:
        return Stack(
            weight=required(node, first),
            scales=operand(node, first + 1),
            input_scale=operand(node, first + 2),
            format=cast(WeightFormat, attributes[f"{name}_format"].as_string()),
            block_size=attributes[f"{name}_block_size"].as_int(),
            input_precision=cast(InputPrecision, attributes[f"{name}_input_precision"].as_string()),
        )

    return Experts(
        x=required(node, 0),
        chosen=required(node, 1),
        shares=required(node, 2),
        gate_up=stack("gate_up", 3),
        down=stack("down", 6),
        experts=attributes["experts"].as_int(),
        features=attributes["features"].as_int(),
        hidden=attributes["hidden"].as_int(),
        activation=cast(Gating, attributes["activation"].as_string()),
        module=attributes["module"].as_string(),
    )


def write(build: Builder, layer: Experts) -> ir.Value:
    inputs: list[Operand] = [layer.x, layer.chosen, layer.shares]
    attributes: dict[str, object] = {
        "experts": layer.experts,
        "features": layer.features,
        "hidden": layer.hidden,
        "activation": layer.activation,
        "module": layer.module,
    }
    for name, stack in zip(STACKS, (layer.gate_up, layer.down), strict=True):
        inputs += [stack.weight, stack.scales, stack.input_scale]
        attributes |= {
            f"{name}_format": stack.format,
            f"{name}_block_size": stack.block_size,
            f"{name}_input_precision": stack.input_precision,
        }
    output = build.node(OP_TYPE, inputs, attributes, domain=DOMAIN).outputs[0]
    output.dtype, output.shape = ir.DataType.FLOAT, layer.x.shape
    return output
