"""Raises a model's standard operators to the dialect's operator set, keeping what ONNX Runtime computes.

ONNX's own converter needs the rank of every softmax, gives `Pad` and `Clip` float32 bounds whatever their
data, changes which pixels an old `Resize` keeps, and drops metadata. Few operators ever changed their form.
"""

from __future__ import annotations

import numpy as np
import onnx_ir as ir

from tensorsmith.dialect import OPSET
from tensorsmith.errors import ModelError
from tensorsmith.graph.builder import Builder, operand, remove, replace, required
from tensorsmith.graph.checking import infer_shapes

OLDEST = 7

REDUCTIONS = ("L1", "L2", "LogSum", "LogSumExp", "Max", "Mean", "Min", "Prod", "SumSquare")
BECAME_INPUTS: dict[str, tuple[int, tuple[str, ...]]] = {
    "Slice": (10, ("starts", "ends", "axes")),
    "Squeeze": (13, ("axes",)),
    "Unsqueeze": (13, ("axes",)),
    "Split": (13, ("split",)),
    "ReduceSum": (13, ("axes",)),
    "Pad": (11, ("pads",)),
    "TopK": (10, ("k",)),
} | {f"Reduce{kind}": (18, ("axes",)) for kind in REDUCTIONS}
"""The operator set in which these integer attributes became an operator's second and later inputs."""


def raise_opset(model: ir.Model) -> None:
    old = model.opset_imports.get("", OPSET)
    if old < OLDEST:
        raise ModelError(f"it uses operator set {old}, and the oldest supported is {OLDEST}. Export it again")
    model.opset_imports[""] = max(old, OPSET)
    Builder(model.graph).share_names()
    for graph in tuple(model.graphs()):
        for node in tuple(graph):
            node.version = None
            if node.domain == "":
                _raise(node, old)
    if old < 13:
        # These come last, since only the newer operators' inference finds the rank after a computed reshape.
        infer_shapes(model)
        for node in tuple(model.graph.all_nodes()):
            if node.domain == "" and node.op_type in ("Softmax", "LogSoftmax", "Hardmax"):
                _raise_softmax(Builder.before(node), node)


def _raise(node: ir.Node, old: int) -> None:
    build, attributes = Builder.before(node), node.attributes
    since, moved = BECAME_INPUTS.get(node.op_type, (0, ()))
    for index, name in enumerate(moved if old < since else (), 1):
        if name in attributes and (values := np.ravel(attributes.pop(name).value)).size:
            _set_input(node, index, build.constant(values, np.int64))

    match node.op_type:
        case "BatchNormalization" if old < 9:
            if attributes.get_int("spatial", 1) != 1:
                raise _gone(node, "spatial=0")
            attributes.pop("spatial", None)
        case "Scan" if old < 9:
            raise _gone(node, "a batch axis")
        case "Upsample" | "Resize" if old < 11:
            _raise_resize(build, node)
        case "Resize" if old < 13:
            if attributes.get_string("coordinate_transformation_mode") == "tf_half_pixel_for_nn":
                raise _gone(node, "tf_half_pixel_for_nn")
            if operand(node, 3) is not None:
                node.replace_input_with(2, None)
        case "Scatter":
            node.op_type = "ScatterElements"
        case "Clip" | "Pad" if old < 11:
            for name, index in (("min", 1), ("max", 2), ("value", 2)):
                if name in attributes:
                    bound = build.constant(attributes.pop(name).value, np.float32)
                    _set_input(node, index, build.CastLike(bound, node.inputs[0]))
        case "Dropout" if old < 12:
            attributes.pop("ratio", None)
        case "RoiAlign" if old < 16:
            attributes.add(ir.AttrString("coordinate_transformation_mode", "output_half_pixel"))
        case "Split" if old < 18 and operand(node, 1) is None:
            attributes.add(ir.AttrInt64("num_outputs", len(node.outputs)))
        case "DFT" if old < 20:
            _set_input(node, 2, build.constant(attributes.get_int("axis", 1), np.int64))
            attributes.pop("axis", None)
        case "GridSample" if old < 20:
            attributes.add(ir.AttrString("mode", attributes.get_string("mode", "linear").removeprefix("bi")))
        case "GroupNormalization" if old < 21:
            channels = build.Shape(node.inputs[0], start=1, end=2)
            repeats = build.Div(channels, build.ints(attributes["num_groups"].as_int()))
            for index in (1, 2):
                each = build.Expand(build.Unsqueeze(node.inputs[index], build.ints(1)), repeats)
                node.replace_input_with(index, build.Reshape(each, build.ints(-1)))
        case "MeanVarianceNormalization" if "axes" not in attributes:
            # ONNX's shape inference fails on the default.
            attributes.add(ir.AttrInt64s("axes", [0, 2, 3]))
        case "SimplifiedLayerNormalization" if len(node.outputs) == 1:
            # ONNX Runtime's name for it, which its optimizer writes into the standard domain.
            node.op_type = "RMSNormalization"


def _raise_softmax(build: Builder, node: ir.Node) -> None:
    """It used to span every axis from `axis` on."""
    x, axis = required(node, 0), node.attributes.get_int("axis", 1)
    if axis == -1 or (x.shape is not None and axis == len(x.shape) - 1):
        node.attributes.add(ir.AttrInt64("axis", -1))
        return
    flat = build.node(node.op_type, [build.Flatten(x, axis=axis)], {"axis": -1}).outputs[0]
    _supersede(node, build.Reshape(flat, build.Shape(x), allowzero=1))


def _raise_resize(build: Builder, node: ir.Node) -> None:
    x, mode = node.inputs[0], node.attributes.get_string("mode", "nearest")
    scales = operand(node, 1) or build.constant(node.attributes["scales"].value, np.float32)
    form = {"mode": mode.removeprefix("bi"), "coordinate_transformation_mode": "asymmetric"}
    grows = node.op_type == "Upsample" or (
        scales.const_value is not None and scales.const_value.numpy().min() >= 1
    )
    if mode == "nearest" and not grows:
        # ONNX Runtime rounds up along the axes that shrink, and down along those that grow.
        one = build.constant(1, np.float32)
        x = build.Resize(x, None, build.Min(scales, one), nearest_mode="ceil", **form)
        scales = build.Max(scales, one)
    _supersede(node, build.Resize(x, None, scales, nearest_mode="floor", **form))


def _supersede(node: ir.Node, result: ir.Value) -> None:
    replace(node.outputs[0], result)
    remove(node)


def _set_input(node: ir.Node, index: int, value: ir.Value) -> None:
    node.resize_inputs(max(len(node.inputs), index + 1))
    node.replace_input_with(index, value)


def _gone(node: ir.Node, feature: str) -> ModelError:
    return ModelError(
        f"{node.op_type} {node.name!r} uses {feature}, which ONNX has dropped. "
        "Export the model again with operator set 13 or newer"
    )
