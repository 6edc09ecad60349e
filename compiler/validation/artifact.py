"""Validates every target of a freshly built artifact, and explains each failure."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from tensorsmith.compiler.stages import History
from tensorsmith.compiler.validation.blame import Blame
from tensorsmith.compiler.validation.exam import Exam
from tensorsmith.compiler.validation.gates import Judge
from tensorsmith.compiler.validation.target import validate_target
from tensorsmith.progress import Progress


def validate_artifact(
    folder: Path, history: History, judge: Judge, exam: Exam[Any], progress: Progress
) -> tuple[dict[str, dict[str, Any]], bytes | None]:
    """Each target's record and, if all passed and the recipe keeps one, the sample."""
    at_limits: list[str] = []
    if judge.lossy and exam.shapes():
        # Rounding would hide a small fault at these sizes, so the graph is checked from before it was rounded.
        with (
            progress.stage("Check the axes' limits"),
            exam.trial(history.last_lossless, history.scratch) as runner,
        ):
            at_limits = exam.check_limits(runner, judge.gates.max_abs_error or 0.0)

    records, passed = {}, {}
    for target in map(str, history.recipe.targets):
        outcome = validate_target(folder, target, judge, exam, progress, at_limits)
        if outcome.inaccurate:
            with progress.stage("Find what did the harm"):
                outcome.record["diagnosis"] = Blame(history, judge, exam, target).explain()
        records[target] = outcome.record
        if outcome.marked and outcome.record["status"] == "passed":
            passed[target] = outcome.marked
    if len(passed) < len(records) or not judge.gates.keep_sample:
        return records, None
    with progress.stage("Keep a sample"):
        return records, exam.encode_sample(folder, judge, passed)
