"""Runs the float graph with some weights rounded. Layers' weights are inputs, so one engine serves every layer."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import cached_property
from pathlib import Path
from typing import cast

import onnx_ir as ir

from tensorsmith.compiler.auto.survey import probe_option
from tensorsmith.compiler.auto.units import Unit, layer_choice
from tensorsmith.compiler.calibration.results import Results
from tensorsmith.compiler.recipe import Recipe
from tensorsmith.compiler.trial import trial_engine
from tensorsmith.dialect import embedding_bag
from tensorsmith.dialect.standard import lower
from tensorsmith.dialect.table_formats import TableFormat
from tensorsmith.graph.builder import tensor_of
from tensorsmith.graph.tensors import dims, map_rows
from tensorsmith.passes.quantize.decoding import decode_rows
from tensorsmith.passes.quantize.layers import find_layers
from tensorsmith.passes.quantize_tables import narrow_table
from tensorsmith.passes.quantize_tables.decoding import decode
from tensorsmith.runtime.executors.cpu import CpuExecutor
from tensorsmith.signature import Array, Batch

Run = Callable[[Batch], Batch]


class Prober:
    """It loads nothing until it is first used, and holds one float32 copy of the layers until it is closed."""

    def __init__(self, model: ir.Model, recipe: Recipe, scratch: Path) -> None:
        self._model, self._recipe, self._scratch = model, recipe, scratch
        self._layers = {each.key: each for each in find_layers(model.graph, recipe.model.onnx is not None)}
        self._stack = ExitStack()

    @contextmanager
    def rounding(self, units: Sequence[Unit], probes: Results | None) -> Iterator[Run]:
        """Runs with `units` in their probes' precision."""
        layers = {key: unit for unit in units if unit.kind == "layer" for key in unit.weights}
        weights = {
            key: self._rounded(key, layers[key], probes) if key in layers else self._exact(key)
            for key in self._layers
        }
        with ExitStack() as stack:
            if tables := [unit for unit in units if unit.kind == "table"]:
                engine = stack.enter_context(trial_engine(self._with_rounded(tables), self._scratch))
            else:
                engine = self._engine
            try:
                yield lambda batch: engine.run({**batch, **weights})
            finally:
                weights.clear()

    def close(self) -> None:
        self._stack.close()
        for name in ("_engine", "_held"):
            self.__dict__.pop(name, None)

    @cached_property
    def _graph(self) -> ir.Model:
        def stays(node: ir.Node) -> bool:
            """Lookups stay whole, so that large tables are read where they are."""
            tied = any(value is not None and value.name in self._layers for value in node.inputs)
            return embedding_bag.matches(node) and not tied

        model = lower(self._model, keep=stays)
        for key in self._layers:
            value = model.graph.initializers.pop(key)
            value.dtype, value.shape = ir.DataType.FLOAT, ir.Shape(dims(tensor_of(value)))
            value.const_value = None
            if not value.is_graph_input():
                model.graph.inputs.append(value)
        return model

    @cached_property
    def _engine(self) -> CpuExecutor:
        return self._stack.enter_context(trial_engine(self._graph, self._scratch))

    @cached_property
    def _held(self) -> dict[str, Array]:
        return {}

    def _exact(self, key: str) -> Array:
        if key not in self._held:
            self._held[key] = tensor_of(self._layers[key].weight).numpy()
        return self._held[key]

    def _rounded(self, key: str, unit: Unit, probes: Results | None) -> Array:
        layer = self._layers[key]
        if probes is None or (encoded := probes.get(key)) is None:
            raise ValueError(f"{layer.name} was not surveyed")
        self._held.pop(key, None)
        height, width = dims(layer.matrix)
        rows = decode_rows(layer_choice(layer, probe_option(unit), self._recipe), encoded, width, 0, height)
        return rows.reshape(dims(tensor_of(layer.weight)))

    def _with_rounded(self, tables: Sequence[Unit]) -> ir.Model:
        model = self._graph.clone()
        for unit in tables:
            value = model.graph.initializers[unit.weights[0]]
            value.const_value = _round_trip(tensor_of(value), cast(TableFormat, probe_option(unit).precision))
        return model


def _round_trip(table: ir.TensorProtocol, format: TableFormat) -> ir.TensorProtocol:
    dim = dims(table)[1]
    return map_rows(narrow_table(table, format), lambda rows: decode(rows, format, dim), table.dtype, [dim])
