"""Encodes a graph's layers in order, each from the inputs that the layers already encoded give it."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
import onnx_ir as ir

from tensorsmith.compiler.calibration.results import Results
from tensorsmith.compiler.calibration.segments import cut
from tensorsmith.compiler.calibration.stream import Stream
from tensorsmith.dialect import experts, linear
from tensorsmith.errors import DataError
from tensorsmith.graph.builder import Builder
from tensorsmith.passes.quantize.choices import Choice
from tensorsmith.passes.quantize.encoding import encode, gather_for
from tensorsmith.passes.quantize.layers import Layer, find_layers
from tensorsmith.passes.quantize.mixtures import Routed, encode_down, encode_gate_up
from tensorsmith.passes.quantize.rewiring import install
from tensorsmith.passes.quantize.statistics import InputStatistics, Seen
from tensorsmith.progress import Progress
from tensorsmith.signature import Array, Batch


class Walk:
    """Two streams of activations go side by side: the narrowed model's and, for GPTQ to aim at, the float model's."""

    def __init__(
        self,
        model: ir.Model,
        chosen: Sequence[tuple[Layer, Choice]],
        batches: Sequence[Batch],
        scratch: Path,
        results: Results,
    ) -> None:
        self._graph, self._results, self._indices = model.graph, results, range(len(batches))
        self._layers = {layer.key: layer for layer, _ in chosen}
        self._choices = {layer.key: choice for layer, choice in chosen}
        self._narrow = Stream(model, batches, scratch / "narrow")
        corrects = any(choice.method == "gptq" and not choice.shared for _, choice in chosen)
        self._exact = Stream(model, batches, scratch / "exact") if corrects else None
        self._gathering: dict[str, InputStatistics] = {}
        self._unread = {layer.key: len(layer.linears) for layer, _ in chosen}

    def run(self, progress: Progress) -> None:
        readers = {node for layer in self._layers.values() for node in (*layer.linears, *layer.mixtures)}
        stops = [node for node in self._graph if node in readers]
        segments = cut(self._graph, list(map(self._wanted, stops)))
        with progress.stage("Calibrate", len(stops)) as advance:
            for node, segment in zip(stops, segments, strict=True):
                self._narrow.advance(segment, self._install_encoded)
                if self._exact:
                    self._exact.advance(segment)
                if linear.matches(node):
                    self._visit_linear(linear.read(node))
                else:
                    self._visit_mixture(experts.read(node))
                for stream in filter(None, (self._narrow, self._exact)):
                    stream.drop(segment.spent)
                advance(1)

    def _wanted(self, node: ir.Node) -> list[ir.Value]:
        if linear.matches(node):
            layer = linear.read(node)
            return [layer.x, *filter(None, [self._residual(layer)])]
        mixture = experts.read(node)
        return [mixture.x, mixture.chosen, mixture.shares]

    def _residual(self, layer: linear.Linear) -> ir.Value | None:
        """What is added straight to the product, so that the layer can make up for its drift too."""
        corrects = self._choices[str(layer.weight.name)].method == "gptq"
        return layer.residual if corrects and layer.activation == "none" else None

    def _install_encoded(self, segment: ir.Model) -> None:
        build = Builder(segment.graph)
        for layer in find_layers(segment.graph, from_onnx=True):
            if encoded := self._results.get(layer.key):
                install(build, layer, self._choices[layer.key], encoded)

    def _visit_linear(self, layer: linear.Linear) -> None:
        """A weight that several layers share is encoded at the last of them, from the inputs of all."""
        key, residual = str(layer.weight.name), self._residual(layer)
        choice = self._choices[key]
        if key not in self._gathering:
            self._gathering[key] = gather_for(choice, layer.in_features)
        for index in self._indices:
            added = (None, None) if residual is None else self._rows(index, residual, layer.name)
            self._gathering[key].add(Seen(*self._rows(index, layer.x, layer.name), *added))
        self._unread[key] -= 1
        if not self._unread[key]:
            self._results.add(key, encode(self._layers[key].matrix, choice, self._gathering.pop(key)))

    def _visit_mixture(self, mixture: experts.Experts) -> None:
        """Experts that several mixtures share are encoded from the tokens of the first."""
        for index in self._indices:
            for value in (mixture.x, mixture.shares):
                self._rows(index, value, mixture.module)

        def batches() -> Iterator[Routed]:
            for index in self._indices:
                x, chosen, shares = (
                    self._narrow.read(index, each) for each in (mixture.x, mixture.chosen, mixture.shares)
                )
                yield Routed(x, self._exact.read(index, mixture.x) if self._exact else None, chosen, shares)

        first, second = str(mixture.gate_up.weight.name), str(mixture.down.weight.name)
        if first in self._choices and not self._results.get(first):
            self._results.add(first, encode_gate_up(mixture, self._choices[first], batches))
        if second in self._choices and not self._results.get(second):
            gate_up = self._results.get(first)
            before = (self._choices[first], gate_up) if gate_up else None
            self._results.add(second, encode_down(mixture, self._choices[second], batches, before))

    def _rows(self, index: int, value: ir.Value, module: str) -> tuple[Array, Array | None]:
        """`value` as a matrix in the narrow stream and in the exact one."""

        def matrix(stream: Stream) -> Array:
            array = stream.read(index, value)
            if not np.isfinite(array).all():
                raise DataError(
                    f"the calibration data gives NaN or infinity at the input of {module}. "
                    "Check the data, and the weights before that layer"
                )
            return array.reshape(-1, array.shape[-1])

        return matrix(self._narrow), matrix(self._exact) if self._exact else None
