"""Runs a graph's dialect nodes on the native kernels."""

import onnx_ir as ir
import onnxruntime

from tensorsmith.runtime.kernels import library_path


def open_native(model, threads=1):
    """A function from feeds to the outputs by name."""
    options = onnxruntime.SessionOptions()
    options.register_custom_ops_library(str(library_path()))
    options.log_severity_level = 4
    options.intra_op_num_threads = threads
    # Each tensor gets an allocation of its own, so that the sanitizer sees a step outside it.
    options.enable_cpu_mem_arena = False
    options.enable_mem_pattern = False
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    serialized = ir.to_proto(model).SerializeToString()
    session = onnxruntime.InferenceSession(
        serialized, options, providers=["CPUExecutionProvider"], enable_fallback=False
    )
    names = [output.name for output in session.get_outputs()]
    return lambda feeds: dict(zip(names, session.run(None, feeds), strict=True))
