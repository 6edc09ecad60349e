"""Validates every target of a freshly built artifact, and explains each failure."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import cache, partial
from pathlib import Path
from typing import Any

from tensorsmith.adapters import CHOSEN
from tensorsmith.artifact import SAMPLE
from tensorsmith.artifact.manifest import Manifest
from tensorsmith.compiler.adapters.switching import Switching
from tensorsmith.compiler.evidence import Evidence
from tensorsmith.compiler.less_work import for_trial
from tensorsmith.compiler.report.records import ON_CPU, executed, measured
from tensorsmith.compiler.stages import History
from tensorsmith.compiler.validation.adapters.exams import sample_file
from tensorsmith.compiler.validation.adapters.marking import check_unrounded
from tensorsmith.compiler.validation.adapters.runners import Pinned
from tensorsmith.compiler.validation.blame import Blame
from tensorsmith.compiler.validation.builds import DEVICE_ADVICE, BuildBlame
from tensorsmith.compiler.validation.gates import Judge
from tensorsmith.compiler.validation.gpu import open_on_cpu, validate_gpu_target
from tensorsmith.compiler.validation.opening import open_to_validate
from tensorsmith.compiler.validation.target import Outcome, validate_target
from tensorsmith.progress import Progress
from tensorsmith.runtime.engine import Engine
from tensorsmith.targets.gpu.order import Order

ROUNDED_ADAPTERS = (
    "The base passes its gates, and the adapters are applied rightly before rounding, so they only make the "
    "rounding count for more. Choose a wider precision, set `adapters: {dtype: fp32}`, or loosen the gate"
)
WRONG_ROUTER = (
    "The router's graph chooses otherwise than its module, and no pass rounds it. Look in its forward() for "
    "randomness, state kept between calls, or Python branches on sizes or values, which tracing freezes"
)
WRONG_ADAPTERS = (
    "The base passes its gates, and rounding is not at fault. If the gate is wider than float noise, the engine "
    "does not apply the adapters as PEFT does, as when forward() reads a layer's weight without calling the layer. "
    "Leave that layer out of the adapter, or try `mode: merge`"
)


def validate_artifact(
    folder: Path,
    manifest: Manifest,
    history: History,
    evidence: Evidence,
    switching: Switching | None,
    orders: Mapping[str, Order],
    progress: Progress,
    *,
    blames: bool = True,
) -> tuple[dict[str, dict[str, Any]], dict[str, bytes]]:
    """Each target's record and, if all passed and the recipe keeps them, the samples by their files."""
    judge, exam, adapters = evidence.judge, evidence.exam, evidence.adapters
    base = adapters.base if adapters else exam
    judges = {name: judge.for_target(target) for name, target in manifest.targets.items()}
    all_round = all(each.rounds for each in judges.values())
    at_limits: list[str] = []
    unrounded: list[str] = []
    if all_round and base.shapes():
        # Rounding would hide a small fault at these sizes, so the graph is checked from before it was rounded.
        with (
            progress.stage("Check the axes' limits"),
            base.trial(
                for_trial(history.recipe, history.last_lossless, judge.signature), history.scratch
            ) as runner,
        ):
            at_limits = base.check_limits(runner, judge.gates.max_abs_error or 0.0)
    if all_round and switching and adapters:
        with progress.stage("Check the adapters before rounding"):
            unrounded = check_unrounded(history.last_lossless, switching, adapters, judge, history.scratch)

    outcomes, known = {}, at_limits + unrounded
    for target, own in judges.items():
        if target in orders:
            outcome = validate_gpu_target(
                folder, manifest, target, own, exam, progress, known, adapters, history.scratch
            )
        else:
            outcome = validate_target(folder, target, own, exam, progress, known, adapters, just_hashed=True)
        if outcome.inaccurate and ON_CPU in outcome.record and executed(outcome.record):
            outcome.record["diagnosis"] = DEVICE_ADVICE
        elif outcome.inaccurate and blames:
            with progress.stage("Find what did the harm"):
                built = BuildBlame(folder, manifest, history, evidence, orders, target)
                diagnosis = None if known else built.explain()
                if not diagnosis and (at_limits or outcome.base_failed):
                    base_judge = adapters.judge(own) if adapters else own
                    diagnosis = Blame(history, base_judge, base, built.stand_in).explain()
            rounded = judge.lossy and not unrounded
            outcome.record["diagnosis"] = diagnosis or _blame_adapters(evidence, outcome, rounded=rounded)
        outcomes[target] = outcome
    records = {target: outcome.record for target, outcome in outcomes.items()}
    if any(record["failures"] for record in records.values()) or not judge.gates.keep_sample:
        return records, {}

    @contextmanager
    def open_target(target: str) -> Iterator[Engine]:
        if executed(records[target]):
            with open_to_validate(folder, target, Progress(), as_served=False, just_hashed=True) as (
                engine,
                _,
            ):
                yield engine
        else:
            with open_on_cpu(folder, manifest, target, history.scratch) as engine:
                yield engine

    with progress.stage("Keep a sample"):
        return records, _samples(evidence, judges, outcomes, open_target)


def _blame_adapters(evidence: Evidence, outcome: Outcome, *, rounded: bool) -> str:
    exams = [evidence.exam, *(evidence.adapters.each.values() if evidence.adapters else ())]
    if any(exam.source_gives_nan() for exam in exams):
        return "No pass is at fault: with an adapter, the source gives NaN. Check its weights and its scaling"
    if evidence.judge.routed and any(
        gate["output"] == CHOSEN and not gate["passed"] for gate in measured(outcome.record)["gates"]
    ):
        return WRONG_ROUTER
    return ROUNDED_ADAPTERS if rounded else WRONG_ADAPTERS


def _samples(
    evidence: Evidence,
    judges: Mapping[str, Judge],
    outcomes: Mapping[str, Outcome],
    open_target: Callable[[str], AbstractContextManager[Engine]],
) -> dict[str, bytes]:
    passed = {target: outcome.marked for target, outcome in outcomes.items() if outcome.marked}
    samples = {SAMPLE: evidence.exam.encode_sample(judges, passed, open_target)}
    if (adapters := evidence.adapters) is None:
        return samples
    judges = {target: adapters.judge(judge) for target, judge in judges.items()}
    with ExitStack() as stack:
        engine_of = cache(lambda target: stack.enter_context(open_target(target)))

        def pinned(adapter: str | None, target: str) -> nullcontext[Pinned]:
            return nullcontext(Pinned(engine_of(target), judges[target].signature, adapter))

        for name, exam in adapters.parts().items():
            passed = {target: outcome.parts[name] for target, outcome in outcomes.items()}
            samples[sample_file(adapters.record, name)] = exam.encode_sample(
                judges, passed, partial(pinned, name)
            )
    return samples
