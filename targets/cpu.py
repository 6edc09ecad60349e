"""The `cpu` target: ONNX Runtime, with our native kernels for lookups and narrow linear layers."""

from __future__ import annotations

from pathlib import Path

import onnx_ir as ir

from tensorsmith.artifact.manifest import TargetRecord
from tensorsmith.dialect import embedding_bag, linear
from tensorsmith.dialect.standard import lower
from tensorsmith.progress import Advance
from tensorsmith.targets import onnx_file


def build(model: ir.Model, folder: Path, advance: Advance) -> TargetRecord:
    return onnx_file.write(lower(model, keep=is_native), folder, advance)


def is_native(node: ir.Node) -> bool:
    """The dialect nodes that stay. For the rest, ONNX Runtime's own kernels are as fast."""
    return embedding_bag.matches(node) or (linear.matches(node) and linear.read(node).format != "fp32")
