"""The exam of a model that runs batches."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir as ir

from tensorsmith.compiler.recipe import GatesSection
from tensorsmith.compiler.trial import trial_engine
from tensorsmith.compiler.validation.exam import Exam, Marked
from tensorsmith.compiler.validation.gates import Judge
from tensorsmith.compiler.validation.limits import check_limits
from tensorsmith.compiler.validation.reference import Probe, Reference
from tensorsmith.compiler.validation.sample import choose_sample, encode_sample
from tensorsmith.errors import InputError, ModelError, RunError
from tensorsmith.progress import Advance
from tensorsmith.runtime.engine import Engine
from tensorsmith.runtime.executor import Executor
from tensorsmith.runtime.timing import Latency, measure, timing_batches
from tensorsmith.signature import Batch, Signature

RANKING_BATCHES = 4


@dataclass(frozen=True)
class BatchExam(Exam[Engine | Executor]):
    signature: Signature
    reference: Reference
    probes: Sequence[Probe] = ()

    def data(self) -> dict[str, Any]:
        return {
            "description": self.reference.description,
            "rows": sum(self.signature.count_rows(case.inputs) for case in self.reference.cases),
            "synthetic": self.reference.synthetic,
            "notes": self.reference.notes,
        }

    def shapes(self) -> list[dict[str, int]]:
        return [probe.sizes for probe in self.probes]

    def source_gives_nan(self) -> bool:
        return any(np.isnan(array).any() for case in self.reference.cases for array in case.expected.values())

    def trial(
        self, model: ir.Model, scratch: Path, target: str = "cpu", *, paged: bool = True
    ) -> AbstractContextManager[Executor]:
        return trial_engine(model, scratch, target)

    def mark(self, runner: Engine | Executor, judge: Judge, advance: Advance) -> Marked:
        cases, answers = self.reference.cases, []
        for case in cases:
            answers.append(runner.run(case.inputs))
            advance(1 / len(cases))
        return Marked(judge.judge(cases, answers), answers)

    def harm(self, runner: Engine | Executor, judge: Judge) -> float:
        cases = self.reference.cases[:RANKING_BATCHES]
        plain = Judge(GatesSection(), self.signature, lossy=True)
        return plain.judge(cases, [runner.run(case.inputs) for case in cases]).harm(ignoring=judge.ungated())

    def check_limits(self, runner: Engine | Executor, allowed_error: float) -> list[str]:
        return check_limits(runner.run, self.probes, allowed_error)

    def time(self, engine: Engine, *, thorough: bool) -> dict[str, Any]:
        return {"latency": asdict(self.time_at_opt(engine.run, thorough=thorough))}

    def time_at_opt(self, run: Callable[[Batch], object], *, thorough: bool = False) -> Latency:
        """On synthetic inputs at the `opt` shapes or, for a model that refuses those, on a batch of its data."""
        seconds, most_runs = (5.0, 2000) if thorough else (1.0, 300)

        def timed(batches: list[Batch]) -> Latency:
            rows = self.signature.count_rows(batches[0])
            return measure(run, batches, rows, seconds=seconds, most_runs=most_runs)

        try:
            return timed(timing_batches(self.signature))
        except (InputError, ModelError, RunError):
            return timed([self.reference.cases[0].inputs])

    def encode_sample(self, folder: Path, judge: Judge, passed: Mapping[str, Marked]) -> bytes:
        answers = [each.answers for each in passed.values()]
        return encode_sample(self.signature, choose_sample(judge, self.reference.cases, answers))
