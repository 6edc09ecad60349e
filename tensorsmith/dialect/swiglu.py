"""`SwiGLU(gate, up)`: `silu(gate) * up`, on float32 tensors of one shape."""

from __future__ import annotations

import onnx_ir as ir

from tensorsmith.dialect import DOMAIN
from tensorsmith.graph.builder import Builder, required

OP_TYPE = "SwiGLU"


def matches(node: ir.Node) -> bool:
    return node.domain == DOMAIN and node.op_type == OP_TYPE


def write(build: Builder, gate: ir.Value, up: ir.Value) -> ir.Value:
    output = build.node(OP_TYPE, [gate, up], domain=DOMAIN).outputs[0]
    output.dtype, output.shape = ir.DataType.FLOAT, gate.shape
    return output


def define(build: Builder, node: ir.Node) -> list[ir.Value]:
    return [standard(build, required(node, 0), required(node, 1))]


def standard(build: Builder, gate: ir.Value, up: ir.Value) -> ir.Value:
    return build.Mul(build.Mul(gate, build.Sigmoid(gate)), up)
