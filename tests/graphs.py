"""Small graphs for tests, and a way to run them by the dialect's standard definitions."""

import numpy as np
import onnx_ir as ir
import onnxruntime

from tensorsmith.dialect import DOMAIN, OPSET, VERSION
from tensorsmith.dialect.standard import lower
from tensorsmith.graph.builder import Builder
from tensorsmith.graph.checking import infer_shapes


class Sketch(Builder):
    """A model under construction: `g.input(...)`, `g.Relu(x)`, then `g.finish(y=...)`."""

    def __init__(self, opset=OPSET):
        super().__init__(ir.Graph([], [], nodes=[], opset_imports={"": opset, DOMAIN: VERSION}, name="test"))

    def input(self, name, shape, dtype=np.float32):
        value = ir.val(name, ir.DataType.from_numpy(np.dtype(dtype)), shape)
        self.graph.inputs.append(value)
        return value

    def named(self, name, array):
        value = ir.val(name, const_value=ir.Tensor(array))
        value.dtype, value.shape = value.const_value.dtype, ir.Shape(array.shape)
        self.graph.register_initializer(value)
        return value

    def finish(self, **outputs):
        for name, value in outputs.items():
            value.name = name
            self.graph.outputs.append(value)
        model = ir.Model(self.graph, ir_version=11)
        infer_shapes(model)
        return model


def run_standard(model, feeds):
    """The outputs by name, from ONNX Runtime with its own rewrites off."""
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.log_severity_level = 4
    options.intra_op_num_threads = 1
    serialized = ir.to_proto(lower(model)).SerializeToString()
    session = onnxruntime.InferenceSession(serialized, options, providers=["CPUExecutionProvider"])
    return dict(zip([output.name for output in session.get_outputs()], session.run(None, feeds), strict=True))


def op_types(model):
    return [node.op_type for node in model.graph]
