"""Follows a value back to the initializer that it is a view of, and makes one lazy weight for each view."""

from __future__ import annotations

import dataclasses
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from tensorsmith.graph import tensors
from tensorsmith.graph.builder import Builder, operand, producer, required, tensor_of
from tensorsmith.passes.recognise.constants import constant

WIDENED = (ir.DataType.FLOAT, ir.DataType.FLOAT16, ir.DataType.BFLOAT16)
"""The types that float32 holds exactly."""


@dataclass(frozen=True)
class View:
    """A block of a float initializer. `spans` are along the initializer's own axes."""

    root: ir.Value
    spans: tuple[range, ...]
    dtype: ir.DataType
    transposed: bool = False

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(map(len, self.spans[::-1] if self.transposed else self.spans))

    @property
    def whole(self) -> bool:
        return tuple(map(len, self.spans)) == tensors.dims(tensor_of(self.root))

    def flipped(self) -> View:
        return dataclasses.replace(self, transposed=not self.transposed)

    def cut(self, axis: int, start: int, stop: int) -> View:
        spans, axis = list(self.spans), -1 - axis % 2 if self.transposed else axis
        spans[axis] = spans[axis][start:stop]
        return dataclasses.replace(self, spans=tuple(spans))

    def tensor(self) -> ir.TensorProtocol:
        """The block as float32."""
        tensor = tensor_of(self.root)
        if not self.whole:
            tensor = tensors.slice_rows(tensor, self.spans[0].start, self.spans[0].stop)
            if len(self.spans) == 2:
                span = self.spans[1]
                tensor = tensors.map_rows(
                    tensor, lambda rows: rows[:, span.start : span.stop], tensor.dtype, [len(span)]
                )
        if self.transposed:
            tensor = tensors.transpose(tensor)
        return tensor if tensor.dtype == ir.DataType.FLOAT else tensors.cast(tensor, ir.DataType.FLOAT)


def view_of(value: ir.Value | None) -> View | None:
    """The vector or matrix that `value` is, through transposes, slices and casts that lose nothing."""
    if value is None:
        return None
    if value.is_initializer() and (tensor := value.const_value) is not None:
        usable = tensor.dtype in WIDENED and len(tensor.shape) in (1, 2) and not value.is_graph_input()
        return View(value, tuple(map(range, tensors.dims(tensor))), tensor.dtype) if usable else None
    node = producer(value, "Identity", "Transpose", "Cast", "Slice", "Split")
    if node is None or (view := view_of(node.inputs[0])) is None:
        return None
    match node.op_type:
        case "Transpose":
            order = tuple(node.attributes.get_ints("perm", (1, 0)))
            return view.flipped() if len(view.spans) == 2 and order == (1, 0) else view
        case "Cast":
            to = ir.DataType(node.attributes["to"].as_int())
            return dataclasses.replace(view, dtype=to) if to in (view.dtype, ir.DataType.FLOAT) else None
        case "Slice":
            return _sliced(view, node)
        case "Split":
            return _split(view, node, node.outputs.index(value))
    return view


def _sliced(view: View, node: ir.Node) -> View | None:
    starts, stops = constant(required(node, 1)), constant(required(node, 2))
    if starts is None or stops is None:
        return None
    axes = np.arange(len(starts)) if operand(node, 3) is None else constant(operand(node, 3))
    steps = np.ones(1) if operand(node, 4) is None else constant(operand(node, 4))
    if axes is None or steps is None or (steps != 1).any():
        return None
    for axis, start, stop in zip(axes.tolist(), starts.tolist(), stops.tolist(), strict=True):
        view = view.cut(axis, start, stop)
    return view


def _split(view: View, node: ir.Node, index: int) -> View | None:
    axis, count = node.attributes.get_int("axis", 0), len(node.outputs)
    even = np.full(count, -(-view.shape[axis] // count))
    sizes = even if operand(node, 1) is None else constant(operand(node, 1))
    return None if sizes is None else view.cut(axis, int(sizes[:index].sum()), int(sizes[: index + 1].sum()))


class Weights:
    """Gives every reader of a view the same float32 initializer, so that tied weights stay tied."""

    def __init__(self, graph: ir.Graph) -> None:
        self._build = Builder(graph)

    def get(self, view: View) -> ir.Value:
        if view.whole and not view.transposed and tensor_of(view.root).dtype == ir.DataType.FLOAT:
            return view.root
        key = (view.root, view.spans, view.transposed)
        return self._build.once(key, lambda: self._build.weight(str(view.root.name), view.tensor()))
