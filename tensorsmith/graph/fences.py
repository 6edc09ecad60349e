"""Adds nodes that change nothing, where ONNX Runtime would otherwise give a wrong answer or abort.

Its norm fusions check the operators and little else, and then give another answer with no error. A `Sum` of
one operand breaks the pattern, and unlike an `Identity` is not removed first.
"""

from __future__ import annotations

import numpy as np
import onnx_ir as ir

from tensorsmith.graph.builder import Builder, required

ARITHMETIC = ("Add", "Sub", "Mul", "Div", "Pow")
NORM_PARTS = (*ARITHMETIC, "ReduceMean", "Cast")
RECURRENT = ("LSTM", "GRU", "RNN")
NORM_DEPTH = 6
"""The most nodes from a norm's first mean to its square root."""


def fence(model: ir.Model) -> None:
    names = Builder(model.graph)
    for node in tuple(model.graph.all_nodes()):
        if node.domain == "" and node.op_type in RECURRENT:
            _refuse_empty_input(node, names)
        for index, value in enumerate(node.inputs if node.domain == "" else ()):
            source = None if value is None else value.producer()
            if source is not None and source.domain == "" and _misleads(source, node, index):
                # A subgraph's new names must be new to the graphs around it too.
                output = ir.Value(name=names.fresh("fenced"), type=required(node, index).type)
                guard = ir.node("Sum", [value], outputs=[output], name=names.fresh("Fence"))
                node.prepend(guard)
                node.replace_input_with(index, output)


def _refuse_empty_input(layer: ir.Node, names: Builder) -> None:
    """A recurrent layer aborts the process when it gets no rows or no steps. This reshape fails first."""

    def add(op_type: str, *inputs: ir.Value, **attributes: ir.TensorProtocol | int) -> ir.Value:
        output = ir.Value(name=names.fresh("fenced"))
        layer.prepend(ir.node(op_type, inputs, attributes, outputs=[output], name=names.fresh("Fence")))
        return output

    steps, one = required(layer, 0), add("Constant", value=ir.Tensor(np.ones(1, np.float64)))
    # Before operator set 12, which a source file may have, Max takes floats only.
    sizes = add("Cast", add("Shape", steps), to=ir.DataType.DOUBLE)
    filled = add("Cast", add("Max", sizes, one), to=ir.DataType.INT64)
    layer.replace_input_with(0, add("Reshape", steps, filled))


def _misleads(source: ir.Node, reader: ir.Node, index: int) -> bool:
    """Whether a fusion would overlook something about `source` as input `index` of `reader`."""
    match source.op_type, reader.op_type:
        case "Add", "LayerNormalization":
            scales = [value.const_value for value in reader.inputs[1:] if value is not None]
            vectors = all(each is not None and each.size > 1 and len(each.shape) == 1 for each in scales)
            return index == 0 and not (vectors and _spans_last_axis(reader))
        case "Sqrt", "Div":
            return index == 0 or _norm_is_irregular(source, reader)
        case "Div", "Mul":
            # `1 / a * b` becomes `b / a`, without the axes that the 1 had.
            one = required(source, 0).const_value
            return one is not None and one.dtype.is_floating_point() and _adds_axes(source)
    return False


def _spans_last_axis(norm: ir.Node) -> bool:
    axis, shape = norm.attributes.get_int("axis", -1), required(norm, 0).shape
    return axis == -1 or (shape is not None and axis == len(shape) - 1)


def _norm_is_irregular(root: ir.Node, division: ir.Node) -> bool:
    """Looks at the nodes from the first mean down to the scale and the shift."""
    nodes, level = [], [root]
    for _ in range(NORM_DEPTH):
        level = [each for node in level for each in node.predecessors() if each.op_type in NORM_PARTS]
        nodes += level
    if not any(node.op_type == "ReduceMean" for node in nodes):
        return False
    after = [each for scale in division.successors() for each in (scale, *scale.successors())]
    return any(map(_adds_axes, (*nodes, *after))) or any(
        (node.op_type == "ReduceMean" and not node.attributes.get_int("keepdims", 1))
        or (node.op_type == "Pow" and not _squares(node))
        or (node.op_type == "Sub" and _is_mean(required(node, 0)))
        for node in nodes
    )


def _is_mean(value: ir.Value) -> bool:
    return (node := value.producer()) is not None and node.op_type == "ReduceMean"


def _squares(power: ir.Node) -> bool:
    exponent = required(power, 1).const_value
    return exponent is not None and exponent.size == 1 and exponent.numpy().item() == 2


def _adds_axes(node: ir.Node) -> bool:
    """Whether a single number among its operands may give the result more axes."""
    constants = [value.const_value for value in node.inputs if value is not None]
    return node.op_type in ARITHMETIC and any(
        each is not None and each.size == 1 and len(each.shape) > 1 for each in constants
    )
