"""Finds the pass, and then the layer or table, that made an engine miss a gate."""

from __future__ import annotations

import math
import time
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import onnx_ir as ir

from tensorsmith.compiler.less_work import for_trial
from tensorsmith.compiler.recipe import GatesSection
from tensorsmith.compiler.stages import LATE_PASSES, History, Step
from tensorsmith.compiler.validation.exam import Exam
from tensorsmith.compiler.validation.gates import Judge
from tensorsmith.errors import InputError, RunError
from tensorsmith.passes.adapt import Adapt
from tensorsmith.passes.base import LossyPass, Stored
from tensorsmith.passes.page_kv import PageKV
from tensorsmith.progress import ignore

MOST_CULPRITS = 3

EXPORT_ADVICE = (
    "The export did the harm: before any pass, the graph already differs from the source. Look in forward() for "
    "randomness, state kept between calls, or Python branches on sizes or values, which tracing freezes. If the "
    "model is only ill-conditioned, name a wider `max_abs_error`"
)
PAGING_ADVICE = (
    "The pass page_kv did the harm: the graph is sound without the pool, and wrong when it reads keys and values "
    "back from it. Turn it off with `passes: {page_kv: false}`, and please report this model"
)
ADAPTING_ADVICE = (
    "The pass adapt did the harm: without it the gates pass, and it should not change rows that use no adapter. "
    "If the gate is not on the edge, use `mode: merge`, and please report this model"
)
LESS_WORK_ADVICE = (
    "A pass that leaves work out did the harm: the graph passes without skip_padding, skip_unread and share_inputs. "
    "Turn them off with `passes: {skip_padding: false, skip_unread: false, share_inputs: []}`. If the gate is wider "
    "than float noise, please report this model"
)
TOO_TIGHT = "The gate is tighter than float noise and fails without quantization too, so loosen it"

Suspect = tuple[LossyPass, Stored]


@dataclass(frozen=True)
class Blame:
    history: History
    judge: Judge
    exam: Exam[Any]
    target: str
    started: float = field(default_factory=time.monotonic)

    def explain(self) -> str:
        """Blames quantization if the graph before it is sound, and else the step after the last graph that is."""
        if self.exam.source_gives_nan():
            return (
                "No pass is at fault: the source gives NaN. Check its weights, or give it `data.validation`"
            )
        unrounded, last = self.history.last_lossless, self.history.steps[-1]
        lessened = for_trial(self.history.recipe, unrounded, self.judge.signature)
        if lessened is not unrounded and not self._passes(lessened) and self._passes(unrounded):
            return LESS_WORK_ADVICE
        paging = last.applied if isinstance(last.applied, PageKV) else None
        quantized = any(isinstance(step.applied, LossyPass) for step in self.history.steps)
        base = self.history.base
        adapted = any(isinstance(step.applied, Adapt) for step in self.history.steps)
        if (
            adapted
            and self._passes(paging(base).model if paging else base, lossless=False)
            and self._passes(unrounded)
        ):
            return ADAPTING_ADVICE
        if (quantized or paging) and self._passes(unrounded):
            # A trial gives the graph from before paging a float32 pool.
            if paging and (not quantized or self._passes(base, lossless=False)):
                return _paging_advice(paging) if paging.format != "fp32" else PAGING_ADVICE
            return self._among_suspects(reachable=True)
        strict = replace(self, judge=Judge(GatesSection(), self.judge.signature, lossy=False))
        if (quantized or paging) and strict._passes(unrounded):
            return self._among_suspects(reachable=False) if quantized else TOO_TIGHT
        if paging and strict._passes(unrounded, paged=False):
            return PAGING_ADVICE
        for step in reversed(self.history.steps):
            if not isinstance(step.applied, LATE_PASSES) and self._passes(step.before):
                spare = " Turn it off with `passes: {fuse: false}`." if step.applied.name == "fuse" else ""
                return (
                    f"The pass {step.applied.name} did the harm, though it should only reorder float sums.{spare} "
                    "If the gate is wider than float noise, please report this model"
                )
        return EXPORT_ADVICE

    def _out_of_time(self) -> bool:
        return time.monotonic() - self.started > self.exam.search_seconds

    def _among_suspects(self, *, reachable: bool) -> str:
        """All lossy passes are searched together, since the last to run may only have tipped the balance."""
        suspects = [suspect for step in self.history.steps for suspect in _narrowed_by(step)]
        culprits: list[Suspect] = []
        cured = False
        while suspects and not cured and len(culprits) < (MOST_CULPRITS if reachable else 1):
            worst = self._worst(suspects)
            if len(worst) > 1:
                if not culprits:
                    return _group_advice(worst)
                break
            culprits += worst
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
            outcome = TOO_TIGHT
        return ".\n".join([*lines, outcome])

    def _worst(self, suspects: list[Suspect]) -> list[Suspect]:
        """Narrows a part of the suspects at a time and follows the part that does most harm, until one is left or
        time is up. The first split is always made.
        """
        count = len(suspects)
        while len(suspects) > 1 and (len(suspects) == count or not self._out_of_time()):
            size = 1 if len(suspects) <= 6 else -(-len(suspects) // 2)
            parts = [suspects[start : start + size] for start in range(0, len(suspects), size)]
            harm = [self._harm(self._narrow(part)) for part in parts]
            suspects = parts[harm.index(max(harm))]
        return suspects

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
        try:
            with self.exam.trial(model, self.history.scratch, self.target) as runner:
                return self.exam.harm(runner, self.judge)
        except (InputError, RunError):
            return math.inf

    def _passes(self, model: ir.Model, *, lossless: bool = True, paged: bool = True) -> bool:
        """Ranking takes little data, but whether the gates pass is always judged on all of it."""
        allowed = (self.judge.gates.max_abs_error or 0.0) if lossless else math.inf
        try:
            with self.exam.trial(model, self.history.scratch, self.target, paged=paged) as runner:
                judgement = self.exam.mark(runner, self.judge, ignore).judgement
                return not judgement.failures and not self.exam.check_limits(runner, allowed)
        except (InputError, RunError):
            return False


def _paging_advice(paging: PageKV) -> str:
    wider = "fp32" if paging.format == "fp16" else "fp16"
    return (
        f"The pass page_kv did the harm, by keeping keys and values in {paging.format}. With them in fp32, the "
        f"gates pass. Widen them with `page_kv: {{dtype: {wider}}}`"
    )


def _group_advice(group: Sequence[Suspect]) -> str:
    passes = " or ".join(dict.fromkeys(applied.name for applied, _ in group))
    return (
        f"The pass {passes} did the harm, most of all among the {len(group)} weights from {group[0][1].name!r} to "
        f"{group[-1][1].name!r}, where the search ran out of time. Give those a wider precision, or loosen the gate"
    )


def _narrowed_by(step: Step) -> list[Suspect]:
    if not isinstance(step.applied, LossyPass):
        return []
    return [(step.applied, entry) for entry in step.applied.log.stored if entry.precision != "fp32"]
