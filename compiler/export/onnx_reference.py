"""Runs an ONNX file's own operators on ONNX Runtime's CPU provider, with its weights mapped from disk."""

from __future__ import annotations

import os
import re
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import onnx_ir as ir
import onnxruntime

from tensorsmith.compiler.adapters.files import AdapterFiles
from tensorsmith.compiler.export.lora.onnx_weights import SHARES, add_updates
from tensorsmith.compiler.export.onnx_cleaning import open_model
from tensorsmith.compiler.out_of_core import gathered_weights, large
from tensorsmith.compiler.out_of_core.mappings import bounded, evict
from tensorsmith.errors import ModelError
from tensorsmith.graph.builder import Builder, replace
from tensorsmith.graph.checking import prune, skeleton
from tensorsmith.graph.fences import fence
from tensorsmith.graph.files import weight_bytes
from tensorsmith.graph.tensors import FileTensor
from tensorsmith.runtime.executors.cpu import EXACT
from tensorsmith.runtime.threads import usable_cpus
from tensorsmith.signature import Batch

PROVIDERS = ["CPUExecutionProvider"]

HUGE_BYTES = 1 << 30
HUGE_MATRIX_BYTES = 1 << 27
"""Above these, for all weights and for one product's, ONNX Runtime is kept from making rearranged copies."""


class Reference:
    def __init__(self, path: Path, adapters: Sequence[AdapterFiles] = ()) -> None:
        """With `adapters`, the graph also takes `SHARES`."""
        self._name = path.name
        model = open_model(path)
        if adapters:
            add_updates(model, adapters)
        _cast_after_gathering(model)
        stored = [each for each in gathered_weights(model).values() if isinstance(each, FileTensor)]
        self.tables = [stored[index] for index in large(dict(enumerate(each.nbytes for each in stored)))]
        """Those whose pages are kept from piling up."""
        evict(self.tables)
        fence(model)
        options = onnxruntime.SessionOptions()
        options.log_severity_level = 4
        options.intra_op_num_threads = usable_cpus()
        # Idle threads that spin would take the CPU from the engine that is measured beside this one.
        settings = EXACT | {"session.force_spinning_stop": "1"}
        if _is_huge(model):
            options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
            settings["session.disable_prepacking"] = "1"
        if folder := _leave_weights_on_disk(model):
            settings["session.model_external_initializers_file_folder_path"] = folder
        for key, value in settings.items():
            options.add_session_config_entry(key, value)
        # Folding the nested branches of an unoptimized PyTorch export crashes ONNX Runtime.
        disabled = (
            ["ConstantFolding"] if any(node.op_type == "If" for node in model.graph.all_nodes()) else []
        )
        try:
            self._session = onnxruntime.InferenceSession(
                ir.to_proto(model).SerializeToString(),
                options,
                providers=PROVIDERS,
                disabled_optimizers=disabled,
            )
        except Exception as error:  # ONNX Runtime's errors share no narrower base.
            fix = "Export the model again, with operators that ONNX Runtime has on the CPU"
            if "tensor(int32)" in str(error) and "tensor(int64)" in str(error):
                fix = "Cast ids and offsets to int64 inside the model (`.long()` in PyTorch), and export it again"
            raise ModelError(f"ONNX Runtime cannot load {path}: {_reason(error)}. {fix}") from None
        self._outputs = [str(value.name) for value in model.graph.outputs]

    def output_types(self) -> dict[str, ir.DataType]:
        """Of the outputs that are tensors."""
        found = {
            each.name: re.fullmatch(r"tensor\((\w+)\)", each.type) for each in self._session.get_outputs()
        }
        return {name: ir.DataType[match[1].upper()] for name, match in found.items() if match}

    def run(self, batch: Batch, shares: Sequence[float] = ()) -> Batch:
        feed = {**batch, SHARES: np.array(shares, np.float32)} if shares else batch
        try:
            with bounded(self.tables):
                results = self._session.run(self._outputs, feed)
        except Exception as error:
            shapes = ", ".join(f"{name} {list(np.shape(array))}" for name, array in batch.items())
            raise ModelError(
                f"{self._name} fails on ONNX Runtime with inputs {shapes}: {_reason(error)}. "
                "Give the recipe `axes` or `data` that the model takes"
            ) from None
        return dict(zip(self._outputs, results, strict=True))


def check_kernels(model: ir.Model) -> None:
    """ONNX Runtime has some operators in their older versions only."""
    options = onnxruntime.SessionOptions()
    options.log_severity_level, options.intra_op_num_threads = 4, 1
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    try:
        onnxruntime.InferenceSession(skeleton(model).SerializeToString(), options, providers=PROVIDERS)
    except Exception as error:
        # Any other failure is an operator of its own that wants a weight which the skeleton lacks.
        if "NOT_IMPLEMENTED" in str(error):
            raise ModelError(
                f"engines use operator set {model.opset_imports['']}, and there ONNX Runtime "
                f"{onnxruntime.__version__} lacks an operator: {_reason(error)}. "
                "Move that step out of the model, or write it with other operators"
            ) from None


def _cast_after_gathering(model: ir.Model) -> None:
    """The rows are the same, and a large table is not converted whole."""
    casts = {
        node: weight.const_value.nbytes
        for node in model.graph
        if node.op_type == "Cast" and (weight := node.inputs[0]) and weight.const_value is not None
    }
    for cast in large(casts):
        for gather, position in tuple(cast.outputs[0].uses()):
            if (gather.op_type, position) == ("Gather", 0):
                build = Builder.before(gather)
                rows = build.Gather(
                    cast.inputs[0], gather.inputs[1], axis=gather.attributes.get_int("axis", 0)
                )
                replace(gather.outputs[0], build.Cast(rows, to=cast.attributes["to"].as_int()))
        prune(model)


def _is_huge(model: ir.Model) -> bool:
    return weight_bytes(model) > HUGE_BYTES or any(
        value.const_value is not None
        and value.const_value.nbytes > HUGE_MATRIX_BYTES
        and any(reader.op_type in ("MatMul", "Gemm", "Transpose") for reader in value.consumers())
        for value in model.graph.initializers.values()
    )


def _leave_weights_on_disk(model: ir.Model) -> str | None:
    """Names each weight's real file, since ONNX Runtime follows no link out of a folder. Returns their folder."""
    stored = {
        value: (tensor, tensor.path.resolve())
        for graph in model.graphs()
        for value in graph.initializers.values()
        if isinstance(tensor := value.const_value, FileTensor)
    }
    if not stored:
        return None
    folder = os.path.commonpath([path.parent for _, path in stored.values()])
    for value, (tensor, path) in stored.items():
        value.const_value = ir.ExternalTensor(
            path.relative_to(folder),
            tensor.offset,
            tensor.nbytes,
            tensor.dtype,
            shape=tensor.shape,
            name=str(value.name),
        )
    return folder


def _reason(error: Exception) -> str:
    return " ".join(str(error).split(" : ", 3)[-1].split()).rstrip(".")
