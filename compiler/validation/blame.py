"""Finds the pass, and then the layer or table, that made an engine miss a gate."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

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


Suspect = tuple[LossyPass, Stored]


@dataclass(frozen=True)
class Blame:
    history: History
    judge: Judge
    cases: Sequence[Case]
    probes: Sequence[Probe]
    target: str

    def explain(self) -> str:
        """Blames quantization if the graph before it is sound, and else the step after the last graph that is."""
        if any(np.isnan(array).any() for case in self.cases for array in case.expected.values()):
            return (
                "No pass is at fault: the source gives NaN. Check its weights, or give it `data.validation`"
            )
        unrounded = self.history.last_lossless
        if unrounded is not self.history.model:
            if self._passes(unrounded):
                return self._among_suspects(reachable=True)
            strict = Judge(GatesSection(), self.judge.signature, lossy=False)
            if replace(self, judge=strict)._passes(unrounded):
                return self._among_suspects(reachable=False)
        for step in reversed(self.history.steps):
            if not isinstance(step.applied, LossyPass) and self._passes(step.before):
                spare = " Turn it off with `passes: {fuse: false}`." if step.applied.name == "fuse" else ""
                return (
                    f"The pass {step.applied.name} did the harm, though it should only reorder float sums.{spare} "
                    "If the gate is wider than float noise, please report this model"
                )
        return EXPORT_ADVICE

    def _among_suspects(self, *, reachable: bool) -> str:
        """All lossy passes are searched together, since the last to run may only have tipped the balance."""
        suspects = [suspect for step in self.history.steps for suspect in _narrowed_by(step)]
        culprits: list[Suspect] = []
        cured = False
        while suspects and not cured and len(culprits) < (MOST_CULPRITS if reachable else 1):
            culprits.append(self._worst(suspects))
            suspects.remove(culprits[-1])
            cured = reachable and (not suspects or self._passes(self._narrow(suspects), lossless=False))

        lines: list[str] = []
        for applied in dict.fromkeys(applied for applied, _ in culprits):
            entries = [entry for owner, entry in culprits if owner is applied]
            named = ", ".join(f"{entry.name!r} ({entry.precision})" for entry in entries)
            kind = applied.unit if len(entries) == 1 else f"{applied.unit}s, worst first,"
            verb = "also did harm" if lines else "did the harm"
            lines.append(f"The pass {applied.name} {verb}, in the {kind} {named}. {applied.remedy(entries)}")
            if all(owner is not applied for owner, _ in suspects):
                lines[-1] += ". If that leaves the pass nothing to narrow, remove it from the recipe"
        these = "it" if len(culprits) == 1 else "these"
        if cured:
            outcome = f"With {these} in fp32, the gates pass"
        elif reachable:
            outcome = (
                f"The error is spread out: with {these} in fp32 the gates still fail, so choose a wider "
                "precision for the whole model too, or loosen the gate"
            )
        else:
            outcome = "The gate is tighter than float noise and fails without quantization too, so loosen it"
        return ".\n".join([*lines, outcome])

    def _worst(self, suspects: list[Suspect]) -> Suspect:
        """Narrows a part of the suspects at a time and follows the part that does most harm."""
        while len(suspects) > 1:
            size = 1 if len(suspects) <= 6 else -(-len(suspects) // 2)
            parts = [suspects[start : start + size] for start in range(0, len(suspects), size)]
            harm = [self._harm(self._narrow(part)) for part in parts]
            suspects = parts[harm.index(max(harm))]
        return suspects[0]

    def _narrow(self, chosen: Sequence[Suspect]) -> ir.Model:
        """The graph with only `chosen` quantized."""
        model = self.history.last_lossless
        for step in self.history.steps:
            own = [suspect for suspect in _narrowed_by(step) if suspect in chosen]
            if own and model is step.before and own == _narrowed_by(step):
                model = step.after
            elif own:
                model = own[0][0].restricted(entry.name for _, entry in own)(model).model
        return model

    def _harm(self, model: ir.Model) -> float:
        cases = self.cases[:RANKING_BATCHES]
        plain = Judge(GatesSection(), self.judge.signature, lossy=True)
        try:
            with trial_engine(model, self.history.scratch, self.target) as engine:
                judgement = plain.judge(cases, [engine.run(case.inputs) for case in cases])
        except (InputError, RunError):
            return math.inf
        return judgement.harm(ignoring=self.judge.ungated())

    def _passes(self, model: ir.Model, *, lossless: bool = True) -> bool:
        try:
            with trial_engine(model, self.history.scratch, self.target) as engine:
                answers = [engine.run(case.inputs) for case in self.cases]
                allowed = (self.judge.gates.max_abs_error or 0.0) if lossless else math.inf
                judgement = self.judge.judge(self.cases, answers)
                return not judgement.failures and not check_limits(engine.run, self.probes, allowed)
        except (InputError, RunError):
            return False


def _narrowed_by(step: Step) -> list[Suspect]:
    if not isinstance(step.applied, LossyPass):
        return []
    return [(step.applied, entry) for entry in step.applied.log.stored if entry.precision != "fp32"]
