"""Cuts a graph into segments that run one after another, each as far as the next layer's inputs."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field

import onnx_ir as ir

from tensorsmith.graph.builder import Builder
from tensorsmith.graph.extraction import reads
from tensorsmith.signature import Batch


@dataclass
class Segment:
    nodes: list[ir.Node]
    inputs: list[ir.Value]
    """The graph's own inputs, and earlier segments' outputs."""
    weights: list[ir.Value]
    outputs: list[ir.Value] = field(default_factory=list)
    spent: list[str] = field(default_factory=list)
    """The values that nothing needs once this segment's wanted values have been read."""


def cut(graph: ir.Graph, wanted: Sequence[Sequence[ir.Value]]) -> list[Segment]:
    """One segment for each list in `wanted`, after which those values are at hand.

    A value that cannot cross between segments, such as a sequence, is computed again from those that can. So is
    one that only weights decide, which would otherwise be kept once for each batch.
    """
    place = {node: index for index, node in enumerate(graph)}
    varying = {value for value in graph.inputs if not value.is_initializer()}
    made_by: dict[ir.Value, Segment | None] = dict.fromkeys(varying)
    last_read: dict[ir.Value, Segment] = {}
    segments = []
    for values in wanted:
        missing = [value for value in dict.fromkeys(values) if value not in made_by]
        nodes, waiting = set(), list(missing)
        while waiting:
            node = waiting.pop().producer()
            if node is not None and node not in nodes:
                nodes.add(node)
                waiting += [value for value in reads(node) if value not in made_by]
        ordered = sorted(nodes, key=place.__getitem__)
        read = dict.fromkeys([*(value for node in ordered for value in reads(node)), *missing])
        inputs = [value for value in read if value in made_by and value.producer() not in nodes]
        segment = Segment(ordered, inputs, [value for value in read if value.is_initializer()], missing)
        for node in ordered:
            if varying.intersection(reads(node)):
                varying.update(node.outputs)
                for value in filter(_can_cross, node.outputs):
                    made_by.setdefault(value, segment)
        for value in (*inputs, *values):
            last_read[value] = segment
            if (maker := made_by.get(value)) is not None and value not in maker.outputs:
                maker.outputs.append(value)
        segments.append(segment)
    for value, segment in last_read.items():
        segment.spent.append(str(value.name))
    return segments


def as_model(segment: Segment, whole: ir.Model, example: Batch) -> ir.Model:
    """Its outputs are each of the segment's flattened, and then its shape, since a rank may not be known."""
    view = ir.GraphView(
        segment.inputs,
        segment.outputs,
        nodes=segment.nodes,
        initializers=segment.weights,
        opset_imports=dict(whole.opset_imports),
        name="segment",
    )
    graph = view.clone()
    for value in graph.inputs:
        if value.shape is None:
            value.shape = ir.Shape([None] * example[str(value.name)].ndim)
    build, results = Builder(graph), list(graph.outputs)
    graph.outputs.clear()
    for value in results:
        flat, shape = build.Reshape(value, build.ints(-1)), build.Shape(value)
        flat.dtype, shape.dtype = value.dtype or ir.DataType.FLOAT, ir.DataType.INT64
        flat.shape, shape.shape = ir.Shape([None]), ir.Shape([None])
        graph.outputs.extend([flat, shape])
    functions = [function.clone() for function in whole.functions.values()]
    return ir.Model(graph, ir_version=whole.ir_version, functions=functions)


def _can_cross(value: ir.Value) -> bool:
    """NumPy has the type, and ONNX Runtime can reshape it."""
    return isinstance(value.type, ir.TensorType) and value.type.dtype.numpy().isbuiltin == 1
