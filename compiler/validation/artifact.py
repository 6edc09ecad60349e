"""Validates every target of a freshly built artifact, and explains each failure."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from tensorsmith.compiler.stages import History
from tensorsmith.compiler.trial import trial_engine
from tensorsmith.compiler.validation.blame import Blame
from tensorsmith.compiler.validation.gates import Judge
from tensorsmith.compiler.validation.limits import check_limits
from tensorsmith.compiler.validation.reference import Case, Probe, Reference
from tensorsmith.compiler.validation.sample import choose_sample
from tensorsmith.compiler.validation.target import validate_target
from tensorsmith.progress import Progress


def validate_artifact(
    folder: Path,
    history: History,
    judge: Judge,
    reference: Reference,
    probes: Sequence[Probe],
    progress: Progress,
) -> tuple[dict[str, dict[str, Any]], list[Case]]:
    """Each target's record, and the sample to keep."""
    at_limits: list[str] = []
    if judge.lossy and probes:
        # Rounding would hide a small fault at these sizes, so the graph is checked from before it was rounded.
        with (
            progress.stage("Check the axes' limits"),
            trial_engine(history.last_lossless, history.scratch) as engine,
        ):
            at_limits = check_limits(engine.run, probes, judge.gates.max_abs_error or 0.0)

    records, answers = {}, []
    for target in history.recipe.targets:
        outcome = validate_target(folder, target, judge, reference, progress, probes, at_limits)
        if outcome.inaccurate:
            with progress.stage("Find what did the harm"):
                outcome.record["diagnosis"] = Blame(history, judge, reference.cases, probes, target).explain()
        records[str(target)] = outcome.record
        answers.append(outcome.answers)
    passed = all(record["status"] == "passed" for record in records.values())
    return records, choose_sample(judge, reference.cases, answers) if passed else []
