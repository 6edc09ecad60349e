"""Checks a decoder on random ids at the limits of its axes: shortest, longest, and several sequences at once."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from tensorsmith.compiler.export.source import Source
from tensorsmith.compiler.recipe import AxisSection
from tensorsmith.compiler.validation.decoder.paths import IN_FLIGHT, Predictor, at_once, predict
from tensorsmith.compiler.validation.limits import too_far
from tensorsmith.decoder import INPUT_IDS, LOGITS, DecoderRecord
from tensorsmith.errors import InputError, ModelError, RecipeError, RunError
from tensorsmith.progress import Progress
from tensorsmith.signature import Array, Signature

LONGEST = 2048
LONGEST_PAST_A_WINDOW = 4224
PAST_A_WINDOW = 64
LONGEST_AT_ONCE = 128
MOST_LOGITS = 1 << 28
KEPT_ROWS = 16
DECODED_ROWS = 8


@dataclass(frozen=True)
class Run:
    """One sequence. Of the source's logits only some rows are kept, in groups that are judged apart."""

    ids: Array
    prefill: int
    expected: list[tuple[str, Array, Array]]
    """Each group's path, positions and logits."""


@dataclass(frozen=True)
class Probe:
    runs: list[Run]

    @property
    def sizes(self) -> dict[str, int]:
        return {"batch": len(self.runs), "sequence": len(self.runs[0].ids)}


def record_probes(
    source: Source,
    signature: Signature,
    record: DecoderRecord,
    windows: Sequence[int],
    declared: Mapping[str, AxisSection],
    progress: Progress,
) -> tuple[list[Probe], list[str]]:
    """The probes, and a note for each limit that was not reached. `windows` are the graph's sliding windows."""
    axis, batch = signature.axes["sequence"], signature.axes["batch"]
    past = [window + PAST_A_WINDOW for window in windows if window + PAST_A_WINDOW <= LONGEST_PAST_A_WINDOW]
    affordable = min(max([LONGEST, *past]), MOST_LOGITS // record.vocabulary, record.longest)
    # A max that is only a default does not keep the check from crossing a sliding window.
    named = getattr(declared.get("sequence"), "max", None)
    longest = min(affordable, axis.max if named else max([axis.max, *past]))
    several = min(axis.opt, LONGEST_AT_ONCE, longest)
    plans = {
        "min": [min(max(1, axis.min), longest)],
        "opt": [max(1, several - 3 * row) for row in range(min(IN_FLIGHT, batch.max))],
        "max": [longest],
    }
    rng = np.random.default_rng(0)
    probes, notes = [], []
    if longest < axis.max:
        notes.append(
            f"sequence was checked up to {longest:,} tokens, not at its max of {axis.max:,}, to bound memory"
        )
    with progress.stage("Run the source at the axes' limits", len(plans)) as advance:
        for limit, lengths in plans.items():
            try:
                probes.append(
                    Probe([_record(source, rng.integers(0, record.vocabulary, n)) for n in lengths])
                )
            except ModelError as error:
                failure = str(error).splitlines()[0]
                if getattr(declared.get("sequence"), limit, None) is not None:
                    raise RecipeError(
                        f"the source model itself fails on {lengths[0]} tokens: {failure}. Give limits that it takes",
                        key=("axes", "sequence", limit),
                    ) from error
                notes.append(f"sequence was not checked at its {limit} of {lengths[0]}: {failure}")
            advance(1)
    return probes, notes


def _record(source: Source, ids: Array) -> Run:
    logits = source.run({INPUT_IDS: ids[None]})[LOGITS][0]
    prefill = max(1, len(ids) - DECODED_ROWS)
    groups = [
        ("prefill", np.unique(np.linspace(0, prefill - 1, KEPT_ROWS, dtype=int))),
        ("prefill", np.arange(max(0, prefill - KEPT_ROWS), prefill)),
        ("decode", np.arange(prefill, len(ids))),
    ]
    return Run(ids, prefill, [(path, rows, logits[rows]) for path, rows in groups if len(rows)])


def check_limits(
    predictor: Predictor, probes: Sequence[Probe], vocabulary: int, allowed_error: float, *, routed: bool
) -> list[str]:
    """A `routed` model is judged by each group's median token, since float noise may tip one to another expert."""

    def problems(run: Run) -> Iterator[tuple[str, str]]:
        logits = predict(predictor, run.ids, vocabulary, run.prefill)
        for path, rows, expected in run.expected:
            actual = logits[rows]
            if routed and np.isfinite(actual).all():
                median = np.argsort(np.abs(actual - expected).max(axis=1))[(len(rows) - 1) // 2]
                expected, actual = expected[median], actual[median]
            if problem := too_far(expected, actual, allowed_error):
                yield path, problem

    failures = []
    for probe in probes:
        where = ", ".join(f"{name}={size}" for name, size in probe.sizes.items())
        try:
            found = {
                path: problem
                for each in at_once(lambda run: list(problems(run)), probe.runs)
                for path, problem in each
            }
        except (InputError, RunError) as error:
            failures.append(f"at {where}, {error}")
            continue
        failures += [f"at {where}, {LOGITS!r} in {path} {problem}" for path, problem in found.items()]
    return failures
