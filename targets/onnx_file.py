"""Writes a lowered graph as the ONNX file that a target's folder holds."""

from __future__ import annotations

from pathlib import Path

import onnx_ir as ir

from tensorsmith.artifact.manifest import TargetRecord
from tensorsmith.graph import files
from tensorsmith.graph.builder import operand
from tensorsmith.graph.checking import check
from tensorsmith.graph.fences import fence
from tensorsmith.progress import Advance
from tensorsmith.version import VERSION

HUGE_MATRIX_BYTES = 256 << 20


def domains(model: ir.Model) -> set[str]:
    return {node.domain for node in model.graph.all_nodes()}


def write(model: ir.Model, folder: Path, advance: Advance) -> TargetRecord:
    for unused in set(model.opset_imports) - domains(model) - {""}:
        del model.opset_imports[unused]
    model.producer_name, model.producer_version = "tensorsmith", VERSION
    fence(model)
    check(model)
    folder.mkdir()
    files.save(model, folder / "model.onnx", advance)
    needs = {domain or "ai.onnx": version for domain, version in model.opset_imports.items()}
    # Folding a branch within a branch or a loop, as unoptimized PyTorch exports have, can crash ONNX Runtime.
    nested = any(node.op_type == "If" for graph in model.graph.subgraphs() for node in graph)
    return TargetRecord(
        f"{folder.name}/model.onnx",
        needs,
        prepack=not _one_matrix_dominates(model),
        fold_constants=not nested,
    )


def _one_matrix_dominates(model: ir.Model) -> bool:
    """Repacking holds a matrix twice for a moment, which for such a model would double the peak memory."""
    weights = (operand(node, 1) for node in model.graph if node.op_type in ("Gemm", "MatMul"))
    sizes = [weight.const_value.nbytes for weight in weights if weight and weight.const_value is not None]
    return max(sizes, default=0) > max(HUGE_MATRIX_BYTES, files.weight_bytes(model) // 3)
