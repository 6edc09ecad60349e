"""Cuts what may be a bag out of its graph, as a small model that runs on a stand-in for the table."""

from __future__ import annotations

import threading
from collections.abc import Mapping

import numpy as np
import onnx
import onnx_ir as ir
import onnxruntime
from onnx import helper, numpy_helper

from tensorsmith.graph.builder import producer, required, tensor_of
from tensorsmith.passes.recognise.bag_parts import Parts, nested, reads
from tensorsmith.passes.recognise.constants import LARGEST, measured
from tensorsmith.signature import Array

STAND_IN_ROWS = 251
"""Id `i` reads row `i % STAND_IN_ROWS`, so that probes use real ids without the real table."""
PATIENCE_SECONDS = 60

OPERATORS = frozenset(
    {"Loop", "If", "SequenceEmpty", "SequenceInsert", "ConcatFromSequence", "Constant", "ConstantOfShape"}
    | {"Shape", "Size", "Reshape", "Squeeze", "Unsqueeze", "Expand", "Concat", "Slice", "Gather", "Range"}
    | {"Identity", "Cast", "CastLike", "Add", "Sub", "Mul", "Div", "Equal", "Less", "Greater", "Not", "Where"}
    | {"ScatterElements", "ReduceProd", "ReduceSum", "ReduceMean", "ReduceMax"}
)
"""All that PyTorch's exporters build a bag from."""
EXACT_TYPES = (ir.DataType.FLOAT, ir.DataType.INT32, ir.DataType.INT64, ir.DataType.BOOL)


class NotABag(Exception):
    """The message says why not."""


class Region:
    """The nodes from the table and `inputs` to the result. `numbers` holds every constant in them."""

    def __init__(self, model: ir.Model, parts: Parts, inputs: list[ir.Value]) -> None:
        self._model, self._parts, self._inputs = model, parts, inputs
        self._table = required(parts.gather, 0)
        self._axes = {
            size.value for value in inputs for size in value.shape or () if not isinstance(size, int)
        }
        self._axes.discard(None)
        self._nodes: set[ir.Node] = set()
        self._constants: list[ir.Value] = []
        self._shapes: dict[ir.Value, tuple[int | ir.SymbolicDim, ...]] = {}
        self._session: onnxruntime.InferenceSession | None = None
        self.numbers: set[float] = set()
        self.scalars: set[float] = set()
        """Those of `numbers` that stand alone, as a padding id does."""
        self._collect()

    def _collect(self) -> None:
        seen, waiting = {self._table, *self._inputs}, [self._parts.result]
        while waiting:
            if (value := waiting.pop()) in seen:
                continue
            seen.add(value)
            shape = producer(value, "Shape")
            sizes = None if shape is None else measured(shape)
            # The newer exporter reads a size from any tensor that has the same axis.
            if sizes is not None and all(isinstance(size, int) or size.value in self._axes for size in sizes):
                self._shapes[value] = sizes
                self.numbers.update(size for size in sizes if isinstance(size, int))
            elif (node := value.producer()) is not None:
                self._nodes.add(node)
                waiting += reads(node)
            elif value.is_graph_input():
                raise NotABag(f"it also depends on input {value.name}")
            else:
                self._constants.append(value)
        for node in self._model.graph:
            for inner in nested(node) if node in self._nodes else ():
                self._inspect(inner)

    def _inspect(self, node: ir.Node) -> None:
        if node.domain != "" or node.op_type not in OPERATORS:
            raise NotABag(f"it uses {node.op_type}")
        if node.op_type == "Cast" and node.attributes["to"].as_int() not in EXACT_TYPES:
            raise NotABag("it computes in another type than float32")
        if self._table in node.inputs and node is not self._parts.gather:
            only_its_form = node.op_type == "Shape" or (
                node.op_type == "CastLike" and node.inputs[0] is not self._table
            )
            if not only_its_form:
                raise NotABag("it reads the table twice")
        held = [value for value in node.inputs if value is not None]
        tensors = [node.attributes["value"].as_tensor()] if "value" in node.attributes else []
        for attribute in node.attributes.values():
            held.extend(attribute.as_graph().outputs if attribute.type == ir.AttributeType.GRAPH else ())
        for value in set(held) - {self._table, *self._inputs}:
            if (tensor := ir.convenience.get_const_tensor(value)) is not None:
                tensors.append(tensor)
        for tensor in tensors:
            if tensor.size > LARGEST:
                raise NotABag("it reads another weight")
            self.numbers.update(np.unique(tensor.numpy()).tolist())
            if tensor.size == 1:
                self.scalars.add(tensor.numpy().item())

    def run(self, stand_in: Array, arrays: Mapping[ir.Value, Array]) -> Array:
        feeds = {value: arrays[value] for value in self._inputs}
        sizes = {
            axis: size
            for value, array in feeds.items()
            for axis, size in zip(value.shape or (), array.shape, strict=True)
        }
        for value, axes in self._shapes.items():
            feeds[value] = np.array([sizes.get(axis, axis) for axis in axes], np.int64)
        named = {str(value.name): array for value, array in (feeds | {self._table: stand_in}).items()}
        options = onnxruntime.RunOptions()
        options.log_severity_level = 4
        # A loop that is no bag need not end on made-up inputs.
        watchdog = threading.Timer(PATIENCE_SECONDS, setattr, (options, "terminate", True))
        watchdog.start()
        try:
            self._session = self._session or self._open(named)
            return np.asarray(self._session.run(None, named, options)[0])
        except Exception:  # ONNX Runtime's errors share no narrower base.
            raise NotABag("it fails on inputs that a bag takes") from None
        finally:
            watchdog.cancel()

    def _open(self, feeds: Mapping[str, Array]) -> onnxruntime.InferenceSession:
        graph = helper.make_graph(
            [ir.serde.serialize_node(node) for node in self._model.graph if node in self._nodes],
            "region",
            [
                helper.make_tensor_value_info(
                    name, helper.np_dtype_to_tensor_dtype(array.dtype), [None] * array.ndim
                )
                for name, array in feeds.items()
            ],
            [helper.make_empty_tensor_value_info(str(self._parts.result.name))],
            [numpy_helper.from_array(tensor_of(value).numpy(), value.name) for value in self._constants],
        )
        self._fold_ids(graph)
        opsets = [helper.make_opsetid("", self._model.opset_imports[""])]
        options = onnxruntime.SessionOptions()
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
        options.log_severity_level, options.intra_op_num_threads = 4, 1
        model = helper.make_model(graph, opset_imports=opsets, ir_version=self._model.ir_version)
        return onnxruntime.InferenceSession(
            model.SerializeToString(), options, providers=["CPUExecutionProvider"]
        )

    def _fold_ids(self, graph: onnx.GraphProto) -> None:
        """Makes the `Gather` of the table read the stand-in's rows."""
        for position, node in enumerate(graph.node):
            for attribute in node.attribute:
                self._fold_ids(attribute.g)
            if node.op_type == "Gather" and node.input[0] == self._table.name:
                ids, stem = node.input[1], f"{node.output[0]}/stand-in"
                steps = [
                    helper.make_node("Cast", [ids], [f"{stem}/wide"], to=onnx.TensorProto.INT64),
                    helper.make_node("Constant", [], [f"{stem}/rows"], value_int=self._parts.table.shape[0]),
                    helper.make_node("Constant", [], [f"{stem}/kept"], value_int=STAND_IN_ROWS),
                    helper.make_node("Mod", [f"{stem}/wide", f"{stem}/rows"], [f"{stem}/from-start"]),
                    helper.make_node("Mod", [f"{stem}/from-start", f"{stem}/kept"], [stem]),
                ]
                node.input[1] = stem
                for step in reversed(steps):
                    graph.node.insert(position, step)
                return
