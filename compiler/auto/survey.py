"""One walk through the float graph: how much work each weight does, and how much each option moves its results.

Each layer is encoded once, in a probe's precision and by the method that it would really get. `probing` follows that
encoding's error to the outputs, and the other options are known by their error relative to it.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import cast

import numpy as np
import onnx_ir as ir

from tensorsmith.compiler.auto.units import Option, Unit, layer_choice
from tensorsmith.compiler.calibration.results import Results
from tensorsmith.compiler.calibration.segments import cut
from tensorsmith.compiler.calibration.stream import Stream
from tensorsmith.compiler.recipe import Recipe
from tensorsmith.dialect import embedding_bag, experts, linear
from tensorsmith.dialect.table_formats import TableFormat
from tensorsmith.errors import DataError
from tensorsmith.graph.builder import tensor_of
from tensorsmith.graph.checking import infer_shapes
from tensorsmith.passes.quantize.encoding import encode, gather_for
from tensorsmith.passes.quantize.estimates import relative_errors
from tensorsmith.passes.quantize.layers import Layer, find_layers
from tensorsmith.passes.quantize.statistics import InputStatistics, Seen
from tensorsmith.passes.quantize_tables import narrow_table
from tensorsmith.passes.quantize_tables.decoding import relative_error
from tensorsmith.progress import Advance
from tensorsmith.signature import Batch

PROBE_BLOCK = 32


@dataclass
class Findings:
    """Both are by a weight's name."""

    ratios: dict[str, list[float]] = field(default_factory=dict)
    """The squared error of each of its unit's options, over the probe's."""
    calls: dict[str, list[tuple[int, int]]] = field(default_factory=dict)
    """For each use at the `opt` shapes: a layer's rows and 1, a mixture's choices and the experts that they reach,
    or a table's ids and bags."""


def probe_option(unit: Unit) -> Option:
    """Coarse enough to stand out from float noise, and fine enough that errors still add up."""
    int4 = [option for option in unit.options if option.precision == "int4"]
    return min(int4, key=lambda option: abs(option.block_size - PROBE_BLOCK), default=unit.options[-1])


def survey(
    model: ir.Model,
    recipe: Recipe,
    units: Sequence[Unit],
    batches: Sequence[Batch],
    at_opt: Batch,
    scratch: Path,
    results: Results,
    advance: Advance,
) -> Findings:
    """`results` gains the probes of the layers. It advances by 1 in all."""
    model = model.clone()
    infer_shapes(model)
    owners = {weight: unit for unit in units if unit.searched for weight in unit.weights}
    every = find_layers(model.graph, recipe.model.onnx is not None)
    layers = {layer.key: layer for layer in every if layer.key in owners}
    findings, gathering = Findings(), dict[str, InputStatistics]()
    unread = Counter({key: len(layer.linears) for key, layer in layers.items()})

    def finish(layer: Layer) -> None:
        unit, seen = owners[layer.key], gathering.pop(layer.key, None)
        probe = layer_choice(layer, probe_option(unit), recipe)
        probe = probe if seen else probe.without_data("only linear layers are surveyed")
        results.add(layer.key, encode(layer.matrix, probe, seen))
        choices = [layer_choice(layer, option, recipe) for option in unit.options]
        if (encoded := results.get(layer.key)) is not None:
            findings.ratios[layer.key] = relative_errors(layer.matrix, probe, encoded, choices, seen)

    stops = [node for node in model.graph if _wanted(node) and _names(node) & owners.keys()]
    stream, last = Stream(model, [*batches, at_opt], scratch / "survey"), len(batches)
    for node, segment in zip(stops, cut(model.graph, list(map(_wanted, stops))), strict=True):
        stream.advance(segment)
        for key, call in _calls(node, stream, last):
            findings.calls.setdefault(key, []).append(call)
        if linear.matches(node) and (key := str(linear.read(node).weight.name)) in layers:
            product, layer = linear.read(node), layers[key]
            if key not in gathering:
                probe = layer_choice(layer, probe_option(owners[key]), recipe)
                gathering[key] = gather_for(probe, product.in_features)
            for index in range(last):
                if not np.isfinite(x := stream.read(index, product.x)).all():
                    raise DataError(
                        f"the calibration data gives NaN or infinity at the input of {product.name}. "
                        "Check the data, and the weights before that layer"
                    )
                gathering[key].add(Seen(x.reshape(-1, product.in_features)))
            unread[key] -= 1
            if not unread[key]:
                finish(layer)
        stream.drop(segment.spent)
        advance(1 / len(stops))
    for key, unit in owners.items():
        if unit.kind == "table":
            findings.ratios[key] = _table_ratios(tensor_of(model.graph.initializers[key]), unit)
        elif key not in findings.ratios:
            finish(layers[key])
    return findings


def _names(node: ir.Node) -> set[str]:
    return {str(value.name) for value in node.inputs if value is not None}


def _wanted(node: ir.Node) -> list[ir.Value]:
    if linear.matches(node):
        return [linear.read(node).x]
    if experts.matches(node):
        return [experts.read(node).chosen]
    lookups = embedding_bag.read(node) if embedding_bag.matches(node) else []
    return [value for each in lookups for value in (each.ids, each.offsets) if value is not None]


def _calls(node: ir.Node, stream: Stream, index: int) -> list[tuple[str, tuple[int, int]]]:
    if linear.matches(node):
        layer = linear.read(node)
        return [(str(layer.weight.name), (stream.read(index, layer.x).size // layer.in_features, 1))]
    if experts.matches(node):
        mixture = experts.read(node)
        choices = stream.read(index, mixture.chosen).size
        return [(str(each.weight.name), (choices, min(choices, mixture.experts))) for each in mixture.stacks]
    calls = []
    for each in embedding_bag.read(node):
        ids = stream.read(index, each.ids)
        bags = ids.size if each.pooling == "none" else math.prod(ids.shape[:-1])
        bags = bags if each.offsets is None else stream.read(index, each.offsets).size
        calls.append((str(each.table.name), (ids.size, bags)))
    return calls


def _table_ratios(table: ir.TensorProtocol, unit: Unit) -> list[float]:
    def squared(option: Option) -> float:
        format = cast(TableFormat, option.precision)
        return relative_error(table, narrow_table(table, format), format) ** 2

    probe = squared(probe_option(unit))
    return [squared(option) / probe if probe else 0.0 for option in unit.options]
