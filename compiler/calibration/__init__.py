"""Runs calibration data through a graph layer by layer, and encodes the layers that need it."""

from __future__ import annotations

import hashlib
import tempfile
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path

import numpy as np
import onnx_ir as ir

from tensorsmith import dialect
from tensorsmith.compiler.cache import cached
from tensorsmith.compiler.calibration.results import Results
from tensorsmith.compiler.calibration.walk import Walk
from tensorsmith.decoder import INPUT_IDS, LOGIT_ROWS
from tensorsmith.errors import DataError
from tensorsmith.graph.checking import infer_shapes, skeleton
from tensorsmith.hashing import hash_file, hash_json
from tensorsmith.passes import quantize as quantize_pass
from tensorsmith.passes.quantize import Quantize
from tensorsmith.progress import Progress
from tensorsmith.signature import Batch
from tensorsmith.version import VERSION


def calibrate(
    quantize: Quantize, model: ir.Model, batches: Sequence[Batch], key: str, scratch: Path, progress: Progress
) -> None:
    """Sets `quantize.calibrated`. It is cached by source, graph, data and each layer's precision and method.

    `model` must have the source's own weights, since only `key` stands for them. `batches` are its feeds. For a
    decoder, they need no `logit_rows`: the head is shown every token.
    """
    if not batches:
        raise DataError("the calibration data has no rows. Give `data.calibration` some, or remove it")
    if any(value.name == LOGIT_ROWS for value in model.graph.inputs):
        batches = [{**batch, LOGIT_ROWS: np.arange(batch[INPUT_IDS].size)} for batch in batches]
    model = model.clone()
    chosen = [
        (layer, choice)
        for layer, choice in quantize.choices(model, has_data=True)
        if choice.needs_data or choice.static
    ]
    asked = [[layer.key, asdict(choice)] for layer, choice in chosen]

    def make(folder: Path) -> None:
        results = Results(folder)
        infer_shapes(model)
        with tempfile.TemporaryDirectory(dir=scratch) as name:
            Walk(model, chosen, batches, Path(name), results).run(progress)
        results.save()

    folder, reused = cached("calibration", hash_json([fingerprint(model, batches, key), asked]), make)
    if reused:
        progress.note("Reused the cached calibration")
    quantize.calibrated = Results(folder).all()


def fingerprint(model: ir.Model, batches: Sequence[Batch], key: str) -> str:
    """A hash of a graph, the weights that `key` stands for, its feeds, and the code that encodes it."""
    content = hashlib.sha256(skeleton(model).SerializeToString(deterministic=True))
    for name, array in (item for batch in batches for item in batch.items()):
        content.update(f"{name}{array.dtype}{array.shape}".encode() + array.tobytes())
    return hash_json([key, content.hexdigest(), _code(), VERSION])


def _code() -> list[str]:
    folders = [Path(file).parent for file in (__file__, quantize_pass.__file__, dialect.__file__)]
    return [hash_file(path) for folder in folders for path in sorted(folder.glob("*.py"))]
