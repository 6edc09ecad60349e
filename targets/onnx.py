"""The `onnx` target: standard operators only, for any ONNX runtime."""

from __future__ import annotations

from pathlib import Path

import onnx_ir as ir

from tensorsmith.artifact.manifest import TargetRecord
from tensorsmith.dialect.standard import lower
from tensorsmith.errors import RecipeError
from tensorsmith.progress import Advance
from tensorsmith.targets import onnx_file

STANDARD_DOMAINS = ("", "ai.onnx", "ai.onnx.ml")


def build(model: ir.Model, folder: Path, advance: Advance) -> TargetRecord:
    lowered = lower(model)
    for node in lowered.graph.all_nodes():
        if node.domain not in STANDARD_DOMAINS:
            raise RecipeError(
                f"the onnx target takes standard operators only, and the source's node {node.name!r} is "
                f"{node.domain}::{node.op_type}. Remove that target, or export the model without such operators",
                key=("targets", "onnx"),
            )
    return onnx_file.write(lowered, folder, advance)
