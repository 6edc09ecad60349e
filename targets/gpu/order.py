"""What a GPU target is told about the model and the recipe."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import onnx_ir as ir

from tensorsmith.adapters import AdapterRecord
from tensorsmith.decoder import DecoderRecord
from tensorsmith.gpu import Compute
from tensorsmith.signature import Signature


@dataclass(frozen=True)
class WideModule:
    """A module whose activations were measured, and do not suit float16."""

    module: str
    peak: float
    """The magnitude that is too large or too small."""
    products: bool = True
    """If not, only its element-wise arithmetic meets that magnitude, and its weights may still narrow."""


@dataclass(frozen=True)
class Order:
    signature: Signature
    compute: Compute = "fp16"
    decoder: DecoderRecord | None = None
    adapters: AdapterRecord | None = None
    gpus: tuple[str, ...] | None = None
    """For `tensorrt`. None is the GPU that is present. With none listed, only the graph is kept."""
    workspace: int | None = None
    timing_cache: Path | None = None
    """A folder."""
    wide: tuple[WideModule, ...] = ()
    """What stays in float32 when `compute` is fp16."""
    split_axes: Mapping[str, str] | None = None
    """For a part of a split model: the profiles' axis for each size that the whole graph's inputs name."""
    host: ir.Model | None = None
    """The lookups that stay on the host, whose outputs are among the graph's inputs."""
