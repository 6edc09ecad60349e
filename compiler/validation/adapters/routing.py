"""The routed model in the source's framework, which is the reference for an engine with a router."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace

import numpy as np

from tensorsmith.adapters import BASE, CHOSEN
from tensorsmith.compiler.export.source import Mix, Source
from tensorsmith.compiler.validation.batches import BatchExam
from tensorsmith.compiler.validation.gates import lossless_tolerance
from tensorsmith.compiler.validation.reference import Case, Probe, take_case_rows
from tensorsmith.dialect.route import Policy
from tensorsmith.progress import Advance
from tensorsmith.signature import Array, Batch, Signature, TensorSpec

NEAR_TIE = 1e-5
"""Of a row's largest logit. Between two heads that close, float noise decides."""
IDLE_SHARE = 0.05
TWIN_SHARE = 0.01
"""Two heads are alike if they differ by less than this much of what they change in the base's answers."""
COMPARED_VALUES = 1 << 14


def with_chosen(signature: Signature) -> Signature:
    rows = signature.batch_name()
    fixed = (spec.shape[spec.batch_axis] for spec in signature.inputs if spec.batch_axis is not None)
    chosen = TensorSpec(CHOSEN, "int64", (rows or next(fixed, 1),), 0)
    return replace(signature, outputs=(*signature.outputs, chosen))


def without_chosen(signature: Signature) -> Signature:
    return replace(signature, outputs=signature.outputs[:-1])


@dataclass(frozen=True)
class RoutedModel:
    signature: Signature
    """The model's own."""
    router: Source
    policy: Policy
    mix: Mix

    def examine(self, base: BatchExam, advance: Advance) -> BatchExam:
        """`base`'s inputs with the routed answers, but for rows on which the router nearly ties."""
        cases = []
        for case in base.reference.cases:
            cases.append(self._answer(case))
            advance(1 / len(base.reference.cases))
        probes = [Probe(each.sizes, self._answer(each.case)) for each in base.probes]
        before, after = (
            sum(self.signature.count_rows(case.inputs) for case in each)
            for each in (base.reference.cases, cases)
        )
        tied = f"Rows left out, since two heads' scores tie there but for float noise: {before - after:,}"
        notes = base.reference.notes + [tied] * (after < before)
        return BatchExam(
            with_chosen(self.signature), replace(base.reference, cases=cases, notes=notes), probes
        )

    def _answer(self, case: Case) -> Case:
        logits = self.router.run(case.inputs)["output"].astype(np.float64)
        clear = np.flatnonzero(~self._nearly_tied(logits))
        if self.signature.independent_rows and 0 < len(clear) < len(logits):
            case, logits = take_case_rows(self.signature, case, clear), logits[clear]
        shares, chosen = self._choose(logits)
        return Case(case.inputs, self._run(case, shares) | {CHOSEN: chosen}, case.labels)

    def _nearly_tied(self, logits: Array) -> Array:
        """For first place, or for the last that is chosen. An exact tie goes to the first head everywhere."""
        places = [place for place in {0, self.policy.top_k - 1} if place + 1 < self.policy.heads]
        with np.errstate(invalid="ignore"):
            gaps = -np.diff(-np.sort(-logits, axis=1), axis=1)[:, places]
            return np.asarray(((gaps > 0) & (gaps < NEAR_TIE * np.abs(logits).max(1, keepdims=True))).any(1))

    def _choose(self, logits: Array) -> tuple[Array, Array]:
        """Each row's share of each head, and its best head."""
        policy, finite = self.policy, np.asarray(np.isfinite(logits).all(axis=1))
        scores = np.where(finite[:, None], logits, 0)
        best = np.argsort(-scores, axis=1, kind="stable")[:, : policy.top_k]
        top = np.take_along_axis(scores, best, 1)
        weights = np.exp((top - top[:, :1]) / policy.temperature)
        shares = np.zeros_like(scores)
        np.put_along_axis(shares, best, weights / weights.sum(axis=1, keepdims=True), 1)
        shares[~finite] = np.arange(policy.heads) == policy.fallback
        return shares, np.where(finite, best[:, 0], policy.fallback).astype(np.int64)

    def _run(self, case: Case, shares: Array) -> Batch:
        """Rows with the same shares run together, so no layer needs to know which part of its input is whose."""
        distinct, group = np.unique(shares, axis=0, return_inverse=True)
        if len(distinct) <= 1:
            return self.mix(case.inputs, distinct[0].tolist()) if len(distinct) else case.expected
        outputs = {name: np.empty_like(each) for name, each in case.expected.items()}
        # Changing the set of heads costs more than changing their shares.
        for number in np.lexsort((distinct > 0).T):
            rows = np.flatnonzero(group.ravel() == number)
            answers = self.mix(self.signature.take_rows(case.inputs, rows), distinct[number].tolist())
            for spec in self.signature.outputs:
                axis = spec.batch_axis or 0
                np.moveaxis(outputs[spec.name], axis, 0)[rows] = np.moveaxis(answers[spec.name], axis, 0)
        return outputs


def routed_shares(routed: BatchExam, names: list[str]) -> dict[str, float]:
    """The share of rows for which each head is the best."""
    chosen = np.concatenate([case.expected[CHOSEN] for case in routed.reference.cases])
    counts = np.bincount(chosen[chosen != BASE], minlength=len(names))
    return dict(zip(names, (counts / max(1, len(chosen))).tolist(), strict=True))


def head_warnings(
    base: BatchExam, heads: Mapping[str, BatchExam], shares: Mapping[str, float]
) -> Iterator[str]:
    rows = "synthetic rows" if base.reference.synthetic else "rows"
    for name, share in shares.items():
        if share < IDLE_SHARE:
            yield (
                f"Warning: the head {name!r} gets {share:.1%} of the {rows}, under {IDLE_SHARE:.0%}. Train the router "
                "with a penalty against idle heads, or drop the head"
            )
    plain, answers = _values(base), {name: _values(exam) for name, exam in heads.items()}
    noise = lossless_tolerance(np.float32, float(np.abs(plain).max(initial=0)))
    changes = {name: np.abs(each - plain).max(initial=0) for name, each in answers.items()}
    for first, second in itertools.combinations(answers, 2):
        apart = np.abs(answers[first] - answers[second]).max(initial=0)
        if apart <= max(noise, TWIN_SHARE * changes[first]):
            yield f"Warning: the heads {first!r} and {second!r} give the same answers. Keep one, or train them apart"


def _values(exam: BatchExam) -> Array:
    """The source's finite answers to the first batch, which every head's exam has."""
    outputs = exam.reference.cases[0].expected.values()
    flat = np.concatenate(
        [each.ravel()[:: 1 + each.size // COMPARED_VALUES] for each in outputs], dtype=np.float64
    )
    return np.where(np.isfinite(flat), flat, 0)
