"""Finds the pass, and then the layer or table, that made an engine miss a gate."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from tensorsmith.compiler.recipe import GatesSection
from tensorsmith.compiler.stages import History, Step
from tensorsmith.compiler.trial import trial_engine
from tensorsmith.compiler.validation.gates import Judge
from tensorsmith.compiler.validation.limits import check_limits
from tensorsmith.compiler.validation.reference import Case, Probe
from tensorsmith.errors import InputError, RunError
from tensorsmith.passes.base import LossyPass, Stored

MOST_CULPRITS = 3
RANKING_BATCHES = 4
"""Ranking layers by a smooth error takes little data. Whether the gates pass is always judged on all of it."""

EXPORT_ADVICE = (
    "The export did the harm: before any pass, the graph already differs from the source. Look in forward() for "
    "randomness, state kept between calls, or Python branches on sizes or values, which tracing freezes. If the "
    "model is only ill-conditioned, name a wider `max_abs_error`"
)


@dataclass(frozen=True)
class Blame:
    history: History
    judge: Judge
    cases: Sequence[Case]
    probes: Sequence[Probe]
    target: str

    def explain(self) -> str:
        """Walks back to the last graph that passes. The step after it did the harm."""
        if any(np.isnan(array).any() for case in self.cases for array in case.expected.values()):
            return (
                "No pass is at fault: the source gives NaN. Check its weights, or give it `data.validation`"
            )
        for step in reversed(self.history.steps):
            if self._passes(step.before, lossless=self.history.is_lossless(step.before)):
                if isinstance(step.applied, LossyPass):
                    return self._within(step, step.applied)
                spare = " Turn it off with `passes: {fuse: false}`." if step.applied.name == "fuse" else ""
                return (
                    f"The pass {step.applied.name} did the harm, though it should only reorder float sums.{spare} "
                    "If the gate is wider than float noise, please report this model"
                )
        return EXPORT_ADVICE

    def _within(self, step: Step, applied: LossyPass) -> str:
        suspects = [entry for entry in applied.log.stored if entry.precision != "fp32"]
        culprits: list[Stored] = []
        while suspects and len(culprits) < MOST_CULPRITS:
            culprits.append(self._worst(step, applied, suspects))
            suspects.remove(culprits[-1])
            if not suspects or self._passes(self._narrow(step, applied, suspects), lossless=False):
                outcome = (
                    f"With {'it' if len(culprits) == 1 else 'these'} in fp32, the gates pass after this pass"
                )
                break
        else:
            outcome = (
                f"The error is spread out: with these in fp32 the gates still fail, so widen the pass's precision "
                f"for all {applied.unit}s, or loosen the gate"
            )
        named = ", ".join(f"{entry.name!r} ({entry.precision})" for entry in culprits)
        kind = applied.unit if len(culprits) == 1 else f"{applied.unit}s, worst first,"
        return f"The pass {applied.name} did the harm, in the {kind} {named}. {outcome}. {applied.remedy(culprits)}"

    def _worst(self, step: Step, applied: LossyPass, suspects: list[Stored]) -> Stored:
        """Narrows a part of the suspects at a time and follows the part that does most harm."""
        while len(suspects) > 1:
            size = 1 if len(suspects) <= 6 else -(-len(suspects) // 2)
            parts = [suspects[start : start + size] for start in range(0, len(suspects), size)]
            harm = [self._harm(self._narrow(step, applied, part)) for part in parts]
            suspects = parts[harm.index(max(harm))]
        return suspects[0]

    @staticmethod
    def _narrow(step: Step, applied: LossyPass, chosen: Sequence[Stored]) -> ir.Model:
        return applied.restricted(entry.name for entry in chosen)(step.before).model

    def _harm(self, model: ir.Model) -> float:
        cases = self.cases[:RANKING_BATCHES]
        plain = Judge(GatesSection(), self.judge.signature, lossy=True)
        with trial_engine(model, self.history.scratch, self.target) as engine:
            return plain.judge(cases, [engine.run(case.inputs) for case in cases]).harm

    def _passes(self, model: ir.Model, *, lossless: bool) -> bool:
        try:
            with trial_engine(model, self.history.scratch, self.target) as engine:
                answers = [engine.run(case.inputs) for case in self.cases]
                allowed = (self.judge.gates.max_abs_error or 0.0) if lossless else math.inf
                judgement = self.judge.judge(self.cases, answers)
                return not judgement.failures and not check_limits(engine.run, self.probes, allowed)
        except (InputError, RunError):
            return False
