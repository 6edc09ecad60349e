"""Makes the search's measurements, or takes them from an earlier search with the same model and data."""

from __future__ import annotations

import json
from collections.abc import Sequence
from dataclasses import asdict
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np

from tensorsmith.compiler.auto.gauges import Gauge, Reading
from tensorsmith.compiler.auto.gauges.batches import BatchGauge
from tensorsmith.compiler.auto.gauges.decoder import DecoderGauge
from tensorsmith.compiler.auto.gauges.margins import Strain, ratio
from tensorsmith.compiler.auto.journal import Journal
from tensorsmith.compiler.auto.material import gather_material
from tensorsmith.compiler.auto.probing import Prober
from tensorsmith.compiler.auto.subject import Subject
from tensorsmith.compiler.auto.survey import Findings, survey
from tensorsmith.compiler.auto.timing import machine
from tensorsmith.compiler.auto.units import Unit
from tensorsmith.compiler.calibration import fingerprint
from tensorsmith.compiler.calibration.results import Results
from tensorsmith.compiler.recipe import RecipeFile
from tensorsmith.compiler.stages import choose_paging, weight_plan
from tensorsmith.progress import Progress
from tensorsmith.signature import Array, Batch

PROBES_AT_ONCE = 8
FLOOR = 1e-3
"""A unit that the sample does not reach counts as this share of the average, and not as harmless."""


class Bench:
    def __init__(self, subject: Subject, units: Sequence[Unit], progress: Progress) -> None:
        self._subject, self._units, self._progress = subject, units, progress
        self._searched = [unit for unit in units if unit.searched]
        self._prober = Prober(subject.model, subject.file.recipe, subject.scratch)
        self._recorded = False
        self.journal = Journal()
        self.material = gather_material(subject, self._run_exactly)
        self.gauge = self._gauge()

        material, recipe = self.material, subject.file.recipe
        batches = [*material.surveyed, material.at_opt, *material.held, *self.gauge.sample]
        asked = [
            asdict(weight_plan(recipe)),
            bool(recipe.data.calibration),
            list(map(asdict, self._searched)),
        ]
        self._key = [
            fingerprint(subject.model, batches, subject.narrowing.key),
            len(material.surveyed),
            asked,
        ]
        self._gates = [recipe.gates.model_dump(exclude={"max_latency_ms", "keep_sample"}), subject.judged]
        found, folder = self.journal.folder(["survey", self._key], self._survey)
        self.findings, self._probes = Findings(**found), Results(folder)

    def errors(self) -> list[Array]:
        """For each unit and option, in the smooth measure. It takes one short run for each unit that is searched."""
        measured: list[float] = []
        with self._progress.stage(
            "Measure each layer's and table's sensitivity", len(self._searched)
        ) as advance:
            for first in range(0, len(self._searched), PROBES_AT_ONCE):
                group = self._searched[first : first + PROBES_AT_ONCE]
                key = ["probes", self._key, self._subject.judge.ungated(), first]
                measured += self.journal.value(key, partial(self._probe, group))
                advance(len(group))
        floor = max(FLOOR * float(np.median(measured)), 1e-18)
        probed = {unit: max(error, floor) for unit, error in zip(self._searched, measured, strict=True)}
        ratios = self.findings.ratios
        return [
            probed[unit] * np.mean([ratios[key] for key in unit.weights], axis=0)
            if unit.searched
            else np.zeros(1)
            for unit in self._units
        ]

    def guess(self) -> Reading:
        """With every unit as it was probed. It relates the smooth measure to the gates before any plan is built."""

        def measure() -> dict[str, Any]:
            self._record()
            with self._prober.rounding(self._searched, self._probes) as run:
                return asdict(self.gauge.read_run(run))

        with self._progress.stage("Relate the errors to the gates"):
            return _reading(self.journal.value(["guess", self._key, self._gates], measure))

    def check(self, file: RecipeFile, title: str) -> Reading:
        """Quantizes as the compile of `file` will, which finds the calibration in the cache."""
        subject, recipe = self._subject, file.recipe

        def measure() -> dict[str, Any]:
            self._record()
            self.close()
            model = subject.model
            passes, _ = subject.narrowing.passes(recipe, self._progress)
            with self._progress.stage(title):
                for each in filter(None, [*passes, choose_paging(recipe, subject.decoder)]):
                    model = each(model).model
                return asdict(self.gauge.read_model(model))

        # The order of names matters in a recipe, and not in a hash.
        asked = [json.dumps(file.resolved()["passes"]), list(recipe.targets), subject.data_hashes]
        return _reading(self.journal.value(["check", self._key, self._gates, asked, machine()], measure))

    def close(self) -> None:
        """Frees the float weights. A later measurement loads them again."""
        self._prober.close()

    def _gauge(self) -> Gauge:
        subject, held = self._subject, self.material.held
        if subject.decoder:
            return DecoderGauge(subject.judge, held, subject.judged, subject.decoder, subject.scratch)
        initializers = subject.model.graph.initializers
        sizes = (initializers[key] for unit in self._units if unit.kind == "layer" for key in unit.weights)
        weights = sum(each.const_value.size for each in sizes if each.const_value is not None)
        return BatchGauge(subject.judge, held, subject.judged, weights, subject.scratch)

    def _survey(self, folder: Path) -> dict[str, Any]:
        subject, material, results = self._subject, self.material, Results(folder)
        with self._progress.stage("Survey the layers and tables", 1) as advance:
            found = survey(
                subject.model,
                subject.file.recipe,
                self._units,
                material.surveyed,
                material.at_opt,
                subject.scratch,
                results,
                advance,
            )
        results.save()
        return asdict(found)

    def _run_exactly(self, batch: Batch) -> Batch:
        with self._prober.rounding([], None) as run:
            return run(batch)

    def _record(self) -> None:
        if not self._recorded:
            with self._progress.stage("Run the float model on the data that is held out"):
                self.gauge.record(self._run_exactly)
            self._recorded = True

    @cached_property
    def _exact_sample(self) -> list[Batch]:
        return list(map(self._run_exactly, self.gauge.sample))

    def _probe(self, units: Sequence[Unit]) -> list[float]:
        errors = []
        for unit in units:
            with self._prober.rounding([unit], self._probes) as run:
                found = list(map(run, self.gauge.sample))
            errors.append(ratio(self.gauge.distance(self._exact_sample, found), 1))
        return errors


def _reading(content: dict[str, Any]) -> Reading:
    return Reading(content["error"], [Strain(**each) for each in content["strains"]])
