"""Turns each float32 `MatMul` and `Gemm` on a weight into a `Linear`."""

from __future__ import annotations

import json

import numpy as np
import onnx_ir as ir

from tensorsmith.dialect import DOMAIN, VERSION, linear
from tensorsmith.graph.builder import ALIASES, MODULE, Builder, operand, remove, replace, required, tensor_of
from tensorsmith.graph.tensors import dims
from tensorsmith.passes.base import PassLog
from tensorsmith.passes.recognise.constants import constant
from tensorsmith.passes.recognise.weights import View, Weights, view_of

ACTION = "linear layer"


def recognise_linears(model: ir.Model, log: PassLog, from_onnx: bool, weights: Weights | None = None) -> None:
    """May be called again once constants are folded. It leaves the nodes that fed the weights for `prune`."""
    weights = weights or Weights(model.graph)
    layers = {node: view for node in model.graph if (view := weight_of(node)) is not None}
    upright = {view.root for view in layers.values() if view.whole and not view.transposed}
    for node, view in layers.items():
        name = _name(node, view, from_onnx)
        tied = view.root in upright or any(use.node.domain == DOMAIN for use in view.root.uses())
        if view.dtype != ir.DataType.FLOAT:
            log.decline(ACTION, name, f"it computes in {view.dtype.numpy()}, not float32")
        elif view.whole and view.transposed and tied:
            log.decline(ACTION, name, "its tied weight is also read the other way round, and is stored once")
        else:
            _rewrite(node, view, name, weights)
            model.opset_imports[DOMAIN] = VERSION
            log.applied[ACTION] += 1


def weight_of(node: ir.Node) -> View | None:
    """The right side of a product, as `[outputs, inputs]`."""
    if node.domain != "" or node.op_type not in ("MatMul", "Gemm"):
        return None
    view = view_of(node.inputs[1])
    # A product of two weights is itself a weight, which constant folding makes.
    if view is None or len(view.shape) != 2 or 0 in view.shape or view_of(node.inputs[0]) is not None:
        return None
    return view if node.attributes.get_int("transB", 0) else view.flipped()


def _rewrite(node: ir.Node, view: View, name: str, weights: Weights) -> None:
    build, attributes = Builder.before(node), node.attributes
    alpha, beta = attributes.get_float("alpha", 1.0), attributes.get_float("beta", 1.0)
    columns, features = view.shape
    x, added = required(node, 0), operand(node, 2) if beta != 0 else None
    if attributes.get_int("transA", 0):
        shape, x = x.shape, build.Transpose(x, perm=[1, 0])
        x.dtype, x.shape = ir.DataType.FLOAT, None if shape is None else ir.Shape(shape.dims[::-1])
    bias = _bias(build, added, beta, columns, weights) if added is not None and alpha == 1 else None
    layer = linear.Linear(x, weights.get(view), (linear.Part(name, columns),), features, bias)
    y = linear.write(build, layer)
    if y.shape is None:
        y.shape = node.outputs[0].shape
    if alpha != 1:
        y = build.Mul(y, build.constant(alpha, np.float32))
    if added is not None and bias is None:
        y = build.Add(y, added if beta == 1 else build.Mul(added, build.constant(beta, np.float32)))
    replace(node.outputs[0], y)
    remove(node)


def _bias(build: Builder, added: ir.Value, beta: float, columns: int, weights: Weights) -> ir.Value | None:
    """`beta * added` as a constant `[columns]`, if it is the same for every row."""
    view = view_of(added)
    if view is not None and view.shape == (columns,) and beta == 1:
        return weights.get(view)
    array = constant(added) if view is None else view.tensor().numpy()
    if array is None or array.shape not in ((), (1,), (1, 1), (columns,), (1, columns)):
        return None
    return build.constant(np.broadcast_to(array.reshape(-1), columns) * np.float32(beta), np.float32)


def _name(node: ir.Node, view: View, from_onnx: bool) -> str:
    name = str(view.root.name)
    if from_onnx:
        return name
    aliases: list[str] = json.loads(view.root.metadata_props.get(ALIASES, "[]")) or [name]
    module = node.metadata_props.get(MODULE, "")
    inside = [alias for alias in aliases if alias.startswith(f"{module}.")]
    path = min(inside, key=lambda alias: alias.count("."), default=name).removesuffix(".weight")
    # No brackets, since a recipe matches these names with globs.
    sizes = dims(tensor_of(view.root))
    cuts = [
        f".{span.start}:{span.stop}" for span, size in zip(view.spans, sizes, strict=True) if len(span) < size
    ]
    return path + "".join(cuts)
