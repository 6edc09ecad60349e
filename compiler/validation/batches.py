"""The exam of a model that runs batches."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any, Self

import numpy as np
import onnx_ir as ir

from tensorsmith.adapters import AdapterRecord
from tensorsmith.compiler.recipe import GatesSection
from tensorsmith.compiler.trial import trial_engine
from tensorsmith.compiler.validation.adapters.runners import Switch
from tensorsmith.compiler.validation.exam import Exam, Marked
from tensorsmith.compiler.validation.gates import Judge
from tensorsmith.compiler.validation.limits import check_limits
from tensorsmith.compiler.validation.reference import Case, Probe, Reference
from tensorsmith.compiler.validation.sample import choose_sample, encode_sample
from tensorsmith.errors import InputError, ModelError, RunError
from tensorsmith.hashing import hash_bytes
from tensorsmith.progress import Advance
from tensorsmith.runtime.adapters import Adapted, Packed
from tensorsmith.runtime.engine import Engine
from tensorsmith.runtime.executors.base import Executor
from tensorsmith.runtime.executors.cpu import CpuExecutor
from tensorsmith.runtime.timing import Latency, measure, timing_batches
from tensorsmith.signature import Batch, Signature

RANKING_BATCHES = 4
STRESSING_BATCHES = 8
FEW_ROWS = 11
FEWEST_LABELS = 2048
"""On fewer rows, a metric would miss its gate by chance."""


@dataclass(frozen=True)
class BatchExam(Exam[Engine | CpuExecutor]):
    signature: Signature
    reference: Reference
    probes: Sequence[Probe] = ()

    def _rows(self) -> int:
        return sum(self.signature.count_rows(case.inputs) for case in self.reference.cases)

    def data(self) -> dict[str, Any]:
        cases = self.reference.cases
        # Input by input, so that it does not matter where batches are cut.
        judged = [case.inputs[spec.name] for spec in self.signature.inputs for case in cases]
        judged += [case.labels for case in cases if case.labels is not None]
        return {
            "description": self.reference.description,
            "sha256": hash_bytes(array.tobytes() for array in judged),
            "rows": self._rows(),
            "synthetic": self.reference.synthetic,
            "notes": self.reference.notes,
        }

    def shapes(self) -> list[dict[str, int]]:
        return [probe.sizes for probe in self.probes]

    def source_gives_nan(self) -> bool:
        return any(np.isnan(array).any() for case in self.reference.cases for array in case.expected.values())

    def trial(
        self, model: ir.Model, scratch: Path, target: str = "cpu", *, paged: bool = True
    ) -> AbstractContextManager[CpuExecutor]:
        return trial_engine(model, scratch, target)

    @contextmanager
    def trial_with(
        self, model: ir.Model, record: AdapterRecord, adapters: Mapping[str, Packed], scratch: Path
    ) -> Iterator[Switch]:
        with trial_engine(model, scratch) as executor:
            yield Adapted(executor, record, self.signature, adapters)

    @contextmanager
    def running_on(
        self, executor: Executor, record: AdapterRecord | None, adapters: Mapping[str, Packed]
    ) -> Iterator[Callable[[Batch, str | None], object]]:
        if record:
            yield Adapted(executor, record, self.signature, adapters).run
        else:
            yield lambda batch, adapter: executor.run(batch)

    def stressing_batches(self, *, thorough: bool) -> list[Batch]:
        batches = [case.inputs for case in self.reference.cases]
        floats = [spec.name for spec in self.signature.inputs if "float" in spec.dtype]
        extreme = [np.argmax([np.abs(each[name]).max(initial=0) for each in batches]) for name in floats]
        spread = np.linspace(0, len(batches) - 1, len(batches) if thorough else STRESSING_BATCHES, dtype=int)
        chosen = dict.fromkeys(map(int, (*extreme, *spread)))
        return [*(batches[number] for number in chosen), *(probe.case.inputs for probe in self.probes)]

    def retake(self, run: Callable[[Batch], Batch], share: float, scratch: Path) -> Self:
        whole = self.reference
        if whole.cases[0].labels is not None:
            share = max(share, FEWEST_LABELS / max(1, self._rows()))
        count = min(len(whole.cases), math.ceil(share * len(whole.cases)))
        chosen = [whole.cases[i] for i in np.linspace(0, len(whole.cases) - 1, count, dtype=int)]
        cases = [Case(case.inputs, run(case.inputs), case.labels) for case in chosen]
        part = f"{count} of the {len(whole.cases)} batches of " * (count < len(whole.cases))
        return replace(self, reference=Reference(cases, part + whole.description, whole.synthetic), probes=())

    def excerpt(self) -> Self:
        return replace(self, reference=replace(self.reference, cases=self.reference.cases[:RANKING_BATCHES]))

    def few_rows(self) -> Batch:
        signature, batch = self.signature, self.reference.cases[0].inputs
        axis = signature.axes.get(signature.batch_name() or "")
        if (
            axis is None
            or not signature.independent_rows
            or axis.lowest > FEW_ROWS
            or axis.highest is not None
        ):
            return batch
        return signature.take_rows(batch, np.arange(FEW_ROWS) % signature.count_rows(batch))

    def mark(self, runner: Engine | CpuExecutor, judge: Judge, advance: Advance) -> Marked:
        cases, answers = self.reference.cases, []
        for case in cases:
            answers.append(runner.run(case.inputs))
            advance(1 / len(cases))
        return Marked(judge.judge(cases, answers), answers)

    def harm(self, runner: Engine | CpuExecutor, judge: Judge) -> float:
        cases = self.reference.cases[:RANKING_BATCHES]
        plain = Judge(GatesSection(), self.signature, lossy=True)
        return plain.judge(cases, [runner.run(case.inputs) for case in cases]).harm(ignoring=judge.ungated())

    def check_limits(self, runner: Engine | CpuExecutor, allowed_error: float) -> list[str]:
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

    def encode_sample(
        self,
        judges: Mapping[str, Judge],
        passed: Mapping[str, Marked],
        open_target: Callable[[str], AbstractContextManager[Engine | CpuExecutor]],
    ) -> bytes:
        engines = [(judges[target], each.answers) for target, each in passed.items()]
        return encode_sample(self.signature, choose_sample(self.signature, self.reference.cases, engines))
