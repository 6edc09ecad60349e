"""The gauge of a model that runs batches."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
import onnx_ir as ir

from tensorsmith.compiler.auto.gauges import Gauge, Reading, margins
from tensorsmith.compiler.auto.gauges.margins import Strain
from tensorsmith.compiler.auto.probing import Run
from tensorsmith.compiler.trial import trial_engine
from tensorsmith.compiler.validation.gates import Judge
from tensorsmith.compiler.validation.measures import OutputPair
from tensorsmith.compiler.validation.reference import MOST_ANSWER_BYTES, Case
from tensorsmith.errors import DataError, RecipeError
from tensorsmith.signature import Array, Batch, TensorSpec

SAMPLE_PRODUCTS = 1 << 28
"""The sample has as many rows as make this many products with the layers' weights."""
FEWEST_ROWS = 32
HARMFUL_FLIPS = 0.5
"""The share of changed answers that lower accuracy. Those that raise it are not counted on."""


class BatchGauge(Gauge):
    measure = "squared relative error"

    def __init__(self, judge: Judge, held: Sequence[Batch], judged: int, weights: int, scratch: Path) -> None:
        self._judge, self._held, self._judged, self._scratch = judge, held, judged, scratch
        signature, self._cases = judge.signature, list[Case]()
        floats = [spec for spec in signature.outputs if np.dtype(spec.dtype).kind == "f"]
        self._smooth = [spec for spec in floats if spec.name not in judge.ungated()] or floats
        if not floats:
            raise RecipeError(
                "auto follows small errors to a float output, and this model has only integer ones. Return its "
                "scores too, or choose a precision, as in quantize: {weights: int8}",
                key=("passes",),
            )
        self.sample, left = [], max(FEWEST_ROWS, SAMPLE_PRODUCTS // max(1, weights))
        for batch in held:
            rows = signature.count_rows(batch)
            if left > 0:
                cuts = left < rows and signature.independent_rows
                self.sample.append(signature.take_rows(batch, np.arange(left)) if cuts else batch)
            left -= max(1, rows)

    def distance(self, exact: list[Batch], found: list[Batch]) -> float:
        return sum(_pair(spec, exact, found).relative_error().value ** 2 for spec in self._smooth)

    def record(self, run: Run) -> None:
        size = 0
        for batch in self._held:
            if size <= MOST_ANSWER_BYTES:
                self._cases.append(Case(batch, run(batch)))
                size += sum(each.nbytes for each in self._cases[-1].expected.values())
        if any(np.isnan(case.expected[spec.name]).any() for case in self._cases for spec in self._smooth):
            raise DataError("the model gives NaN on the calibration data. Check the data, and the weights")

    def read_run(self, run: Run) -> Reading:
        exact, found = [case.expected for case in self._cases], [run(case.inputs) for case in self._cases]
        error = margins.ratio(self.distance(exact, found), 1)
        return Reading(error, list(self._strains(exact, found)))

    def read_model(self, model: ir.Model) -> Reading:
        with trial_engine(model, self._scratch) as engine:
            return self.read_run(engine.run)

    def _strains(self, exact: list[Batch], found: list[Batch]) -> Iterator[Strain]:
        judge, gates = self._judge, self._judge.gates
        specs = {spec.name: spec for spec in judge.signature.outputs}
        growth = self._judged / max(1, sum(judge.signature.count_rows(each.inputs) for each in self._cases))
        # Calibration data has no labels.
        unlabelled = replace(judge, gates=gates.model_copy(update={"metric": None, "max_metric_drop": None}))
        judgement = unlabelled.judge(self._cases, found)
        if judgement.faults:
            yield Strain(judgement.faults[0], "", margins.UNBOUNDED)
            return
        for verdict in judgement.verdicts:
            if verdict.is_default and gates.max_metric_drop is not None:
                continue
            if verdict.gate != "min_top1_agreement":
                yield margins.of_distance(verdict, growth)
                continue
            rate, count = _flips(_pair(specs[verdict.output], exact, found))
            yield Strain(
                verdict.gate, verdict.output, margins.of_rate(rate, 1 - verdict.limit, count * growth)
            )
        if (limit := gates.max_metric_drop) is not None:
            pair = _pair(specs[judge.scored()[0]], exact, found)
            if gates.metric == "auc" and pair.is_float:
                source, engine = _logs(pair)
                strain = margins.of_drop(*margins.auc_drop(source, engine, len(source) * growth), limit)
            else:
                rate, count = _flips(pair)
                strain = margins.of_rate(HARMFUL_FLIPS * rate, limit, count * growth)
            yield Strain("max_metric_drop", judge.scored()[0], strain)


def _pair(spec: TensorSpec, exact: list[Batch], found: list[Batch]) -> OutputPair:
    return OutputPair(
        [each[spec.name] for each in exact], [each[spec.name] for each in found], spec.batch_axis
    )


def _logs(pair: OutputPair) -> tuple[Array, Array]:
    """The source's and the engine's, as `[answers, classes]`. Where batches differ in classes, the rest have none."""

    def joined(outputs: list[Array]) -> Array:
        parts = [pair.log_probabilities(each) for each in outputs if each.size]
        width = max(each.shape[-1] for each in parts)
        flat = (each.reshape(-1, each.shape[-1]) for each in parts)
        return np.concatenate(
            [np.pad(each, ((0, 0), (0, width - each.shape[1])), constant_values=-np.inf) for each in flat]
        )

    with np.errstate(all="ignore"):
        return joined(pair.expected), joined(pair.actual)


def _flips(pair: OutputPair) -> tuple[float, int]:
    """The share of answers that change, and how many answers there are."""
    if not pair.is_float or not any(each.size for each in pair.expected):
        return 1 - pair.top1_agreement().value, max(1, sum(each.size for each in pair.expected))
    source, engine = _logs(pair)
    with np.errstate(invalid="ignore"):
        return margins.flip_rate(source, engine), len(source)
