"""Gives each unit's options their times, timing each distinct piece of work once."""

from __future__ import annotations

import platform
from collections.abc import Iterator, Sequence
from dataclasses import asdict, astuple
from functools import partial
from pathlib import Path

import numpy as np
import onnxruntime

from tensorsmith.compiler.auto.costs import MOST_WEIGHTS, Lookups, Product, time_lookups, time_product
from tensorsmith.compiler.auto.journal import Journal
from tensorsmith.compiler.auto.subject import Subject
from tensorsmith.compiler.auto.survey import Findings
from tensorsmith.compiler.auto.units import Unit, layer_choice
from tensorsmith.dialect import experts, linear
from tensorsmith.graph.builder import tensor_of
from tensorsmith.graph.tensors import dims
from tensorsmith.hashing import hash_file, hash_json
from tensorsmith.passes.quantize.layers import Layer, find_layers
from tensorsmith.progress import Progress
from tensorsmith.runtime import kernels
from tensorsmith.signature import Array


def machine() -> list[str]:
    """What decides the kernels' speed and their last bits."""
    info = Path("/proc/cpuinfo")
    names = {
        line for line in (info.read_text().splitlines() if info.exists() else []) if "model name" in line
    }
    library = hash_file(kernels.library_path())
    return [*sorted(names), platform.machine(), kernels.vector_path(), library, onnxruntime.__version__]


def time_units(
    subject: Subject, units: Sequence[Unit], findings: Findings, journal: Journal, progress: Progress
) -> list[Array]:
    """In milliseconds. Weights that are widened at load take the same time in any precision, and count as none."""
    model, here = subject.model, machine()
    layers = {layer.key: layer for layer in find_layers(model.graph, subject.from_onnx)}
    cached = sum(layer.matrix.size for layer in layers.values()) <= MOST_WEIGHTS // 4
    known: dict[str, Array] = {}

    def timed(key: object, measure: partial[list[float]]) -> Array:
        if (name := hash_json(key)) not in known:
            known[name] = np.array(
                journal.value(["time", key, here], partial(measure, model, subject.scratch))
            )
        return known[name]

    def parts(unit: Unit, weight: str) -> Iterator[Array]:
        calls = [call for call in findings.calls.get(weight, []) if call[0]]
        if unit.kind == "table":
            formats = [option.precision for option in unit.options]
            for ids, bags in calls:
                lookups = Lookups(ids, bags, *dims(tensor_of(model.graph.initializers[weight])))
                yield timed([astuple(lookups), formats], partial(time_lookups, lookups, formats))
        elif (layer := layers[weight]).linears or layer.mixtures:
            choices = [layer_choice(layer, option, subject.file.recipe) for option in unit.options]
            asked = [[each.format, each.block_size, each.input_precision] for each in choices]
            for rows, runs in calls[-len(layer.linears or layer.mixtures) :]:
                work = _product(layer, rows // runs, cached)
                yield runs * timed([asdict(work), asked], partial(time_product, work, choices))

    times = []
    with progress.stage("Time each precision", len(units)) as advance:
        for unit in units:
            found = [part for weight in unit.weights if unit.searched for part in parts(unit, weight)]
            times.append(sum(found, np.zeros(len(unit.options))))
            advance(1)
    return times


def _product(layer: Layer, rows: int, cached: bool) -> Product:
    """An expert is timed as a linear layer of its size."""
    outputs, inputs = dims(layer.matrix)
    if layer.linears:
        return Product(rows, inputs, outputs, linear.read(layer.linears[0]).activation, cached)
    return Product(rows, inputs, outputs // experts.read(layer.mixtures[0]).experts, "none", cached)
