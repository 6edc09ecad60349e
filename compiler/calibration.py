"""Runs calibration data through the float graph, and records what each linear layer is given."""

from __future__ import annotations

import hashlib
from pathlib import Path

import numpy as np
import onnx_ir as ir

from tensorsmith.compiler.cache import cached
from tensorsmith.compiler.data import Dataset
from tensorsmith.compiler.trial import trial_engine
from tensorsmith.dialect import linear
from tensorsmith.errors import DataError
from tensorsmith.graph.builder import Builder
from tensorsmith.graph.checking import skeleton
from tensorsmith.hashing import hash_file, hash_json
from tensorsmith.passes.quantize.smoothing import InputProfile
from tensorsmith.progress import Progress
from tensorsmith.signature import Array

SAMPLE_ROWS = 256


def profile_inputs(
    model: ir.Model, source_key: str, data: Dataset, scratch: Path, progress: Progress
) -> dict[str, InputProfile]:
    """The profile of each layer's input, by its weight's name. It is cached by source, graph and data.

    `model` must have the source's own weights, since only `source_key` stands for them.
    """
    readers = list(_readers(model).values())

    def make(folder: Path) -> None:
        with (folder / "profiles.npz").open("wb") as file:
            np.savez(file, allow_pickle=False, **_run(model, data, scratch, progress))

    content = hashlib.sha256(skeleton(model).SerializeToString(deterministic=True))
    for name, array in (item for batch in data.batches for item in batch.items()):
        content.update(f"{name}{array.dtype}{array.shape}".encode() + array.tobytes())
    key = hash_json([source_key, content.hexdigest(), hash_file(Path(__file__))])
    folder, reused = cached("calibration", key, make)
    if reused:
        progress.note("Reused the cached calibration")

    seen: dict[str, list[InputProfile]] = {}
    with np.load(folder / "profiles.npz") as saved:
        for index, layers in enumerate(readers):
            profile = InputProfile(saved[f"peaks {index}"], saved[f"rows {index}"])
            for layer in layers:
                seen.setdefault(str(layer.weight.name), []).append(profile)
    return {name: InputProfile.merged(profiles) for name, profiles in seen.items()}


def _readers(model: ir.Model) -> dict[ir.Value, list[linear.Linear]]:
    readers: dict[ir.Value, list[linear.Linear]] = {}
    for layer in map(linear.read, filter(linear.matches, model.graph)):
        readers.setdefault(layer.x, []).append(layer)
    return readers


def _run(model: ir.Model, data: Dataset, scratch: Path, progress: Progress) -> dict[str, Array]:
    modules = [layers[0].name for layers in _readers(model).values()]
    found: dict[str, list[Array]] = {}
    if not modules:
        return {}
    watched = _watch(model, -(-SAMPLE_ROWS // len(data.batches)))
    with progress.stage("Calibrate", len(data.batches)) as advance, trial_engine(watched, scratch) as engine:
        for batch in data.batches:
            for name, array in engine.run(batch).items():
                found.setdefault(name, []).append(array)
            advance(1)
    profiles = {}
    for index, module in enumerate(modules):
        peaks = profiles[f"peaks {index}"] = np.max(found[f"peaks {index}"], axis=0)
        rows = np.concatenate(found[f"rows {index}"])
        profiles[f"rows {index}"] = rows[:: max(1, len(rows) // SAMPLE_ROWS)]
        if not (np.isfinite(peaks).all() and np.isfinite(rows).all()):
            raise DataError(
                f"calibrating on {data.description} gives NaN or infinity at the input of {module}. "
                "Check the data, and the weights before that layer"
            )
    return profiles


def _watch(model: ir.Model, rows: int) -> ir.Model:
    """A copy whose outputs are each layer input's peaks and some of its rows, so that little leaves the engine."""
    model = model.clone()
    build = Builder(model.graph)
    picks = build.constant(np.random.default_rng(0).integers(0, 2**40, rows), np.int64)
    outputs = []
    for index, x in enumerate(_readers(model)):
        # A row of zeros on the end gives an empty input something to reduce and to pick.
        flat = build.Flatten(x, axis=-1)
        padded = build.Pad(flat, build.ints(0, 0, 1, 0))
        count = build.Max(build.Shape(flat, end=1), build.ints(1))
        peaks = build.ReduceMax(build.Abs(padded), build.ints(0), keepdims=0)
        sample = build.Gather(padded, build.Mod(picks, count))
        for name, value, rank in (("peaks", peaks, 1), ("rows", sample, 2)):
            value.name, value.dtype, value.shape = (
                f"{name} {index}",
                ir.DataType.FLOAT,
                ir.Shape([None] * rank),
            )
            outputs.append(value)
    model.graph.outputs.clear()
    model.graph.outputs.extend(outputs)
    return model
