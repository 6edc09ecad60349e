"""Opens an ONNX file as one plain graph, rid of all that describes the model and does not compute it."""

from __future__ import annotations

import ast
from pathlib import Path

import onnx
import onnx_ir as ir
from onnx_ir.passes import common

from tensorsmith.dialect import DOMAIN, OPSET
from tensorsmith.errors import ModelError
from tensorsmith.graph import files
from tensorsmith.graph.builder import MODULE
from tensorsmith.graph.checking import prune

IR_VERSIONS = range(11, 14)
"""From the first that has operator set 23 to the last that ONNX Runtime reads."""

TORCH_SCOPES = "pkg.torch.onnx.name_scopes"


def open_model(path: Path) -> ir.Model:
    """The file's operators as they are. Only the inputs keep their declared shapes.

    Each other value's is in its `meta["declared"]`. The graph's `meta["traced"]` says that `torch.export` made it.
    """
    model = files.load(path)
    model.ir_version = min(max(model.ir_version, IR_VERSIONS[0]), IR_VERSIONS[-1])
    if "ai.onnx" in model.opset_imports:
        model.opset_imports[""] = model.opset_imports.pop("ai.onnx")
    _check_references(model, path)
    try:
        for step in (
            common.RemoveInitializersFromInputsPass(),
            common.TopologicalSortPass(),
            common.InlinePass(),
            common.NameFixPass(),
            common.LiftConstantsToInitializersPass(lift_all_constants=True, size_limit=0),
            prune,
            common.RemoveUnusedOpsetsPass(),
        ):
            step(model)
    except (ValueError, ir.passes.PassError, ir.passes.InvariantError) as error:
        raise ModelError(
            f"{path} is not a valid ONNX model: {error.__cause__ or error}. Export it again"
        ) from None
    if DOMAIN in model.opset_imports:
        raise ModelError(
            f"{path} is already compiled. Name its source model, or an artifact's onnx/model.onnx"
        )
    model.graph.meta["traced"] = any(TORCH_SCOPES in node.metadata_props for node in model.graph)
    _lower_opset(model)
    _strip_descriptions(model)
    _forget_shapes(model)
    return model


def _check_references(model: ir.Model, path: Path) -> None:
    read = [value for node in model.graph.all_nodes() for value in node.inputs if value is not None]
    for value in (*read, *model.graph.outputs):
        if value.producer() is None and not value.is_graph_input() and not value.is_initializer():
            raise ModelError(
                f"{path} is not a valid ONNX model: nothing computes {value.name!r}. Export it again"
            )


def _lower_opset(model: ir.Model) -> None:
    """To the oldest that defines its operators alike. `onnx.helper` stamps one that ONNX Runtime may refuse."""
    stamped = model.opset_imports.get("", OPSET)
    used = {node.op_type for node in model.graph.all_nodes() if node.domain == ""}
    if OPSET < stamped <= onnx.defs.onnx_opset_version() and all(onnx.defs.has(op, stamped) for op in used):
        model.opset_imports[""] = max(
            [OPSET, *(onnx.defs.get_schema(op, stamped).since_version for op in used)]
        )


def _strip_descriptions(model: ir.Model) -> None:
    """Exporters write stack traces, and so the paths of their machine, into these."""
    for graph in model.graphs():
        values = [
            *graph.inputs,
            *graph.initializers.values(),
            *(value for node in graph for value in node.outputs),
        ]
        modules = {node: _module(node) for node in graph}
        tensors = [
            value.const_value for value in values if isinstance(value.const_value, ir.serde.TensorProtoTensor)
        ]
        for tensor in tensors:
            tensor.raw.ClearField("doc_string")
            tensor.raw.ClearField("metadata_props")
            tensor.metadata_props.clear()
        holders: list[ir.Model | ir.Graph | ir.Node | ir.Value] = [model, graph, *graph, *values]
        for described in holders:
            described.doc_string = None
            described.metadata_props.clear()
        for node, module in modules.items():
            if module:
                node.metadata_props[MODULE] = module
    model.graph.name = "main"


def _module(node: ir.Node) -> str | None:
    """PyTorch lists the paths of the modules around a node, outermost first, and then the node's own name."""
    try:
        return str(ast.literal_eval(node.metadata_props[TORCH_SCOPES])[-2])
    except (LookupError, TypeError, ValueError, SyntaxError):
        return None


def _forget_shapes(model: ir.Model) -> None:
    """A model whose inputs were made dynamic after its export still declares the old sizes inside."""
    for graph in model.graphs():
        for value in graph.inputs if graph is not model.graph else ():
            if value.shape is not None and value.shape.dims != (1,):
                value.shape = ir.Shape([None] * len(value.shape))
        for node in graph:
            for value in node.outputs:
                value.meta["declared"], value.shape = value.shape, None
                # Only ONNX Runtime can infer what its own operators give.
                if node.domain == "" and not value.is_graph_output():
                    value.type = None
    for value in model.graph.inputs:
        if value.shape is not None:
            value.shape = ir.Shape(
                [None if isinstance(size, int) and size <= 0 else size for size in value.shape]
            )
