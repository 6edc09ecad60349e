"""Validates one target of an artifact, as it lies on disk, and gives its entry in `validation.json`."""

from __future__ import annotations

import math
import platform
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

import onnxruntime

from tensorsmith.compiler.validation.gates import Judge, figure
from tensorsmith.compiler.validation.limits import check_limits
from tensorsmith.compiler.validation.reference import Probe, Reference
from tensorsmith.errors import InputError, ModelError, RunError
from tensorsmith.progress import Progress
from tensorsmith.runtime.engine import Engine, load
from tensorsmith.runtime.timing import Latency, measure, timing_batches
from tensorsmith.signature import Batch, Signature

LATENCY_ADVICE = (
    "No layer is at fault for latency. Try `quantize` or `quantize_tables`, a smaller `opt` under `axes`, or "
    "more CPUs; or raise `max_latency_ms`"
)


@dataclass(frozen=True)
class Outcome:
    record: dict[str, Any]
    answers: list[Batch]
    inaccurate: bool
    """Whether anything but latency failed."""


def validate_target(
    folder: Path,
    target: str,
    judge: Judge,
    reference: Reference,
    progress: Progress,
    probes: Sequence[Probe] = (),
    known_failures: Sequence[str] = (),
) -> Outcome:
    signature, limit_ms = judge.signature, judge.gates.max_latency_ms
    record: dict[str, Any] = {"gates": [], "figures": {}, "latency": None}
    failures, answers = list(known_failures), []
    with load(folder, target) as engine:
        try:
            with progress.stage(f"Validate {target}", len(reference.cases)) as advance:
                for case in reference.cases:
                    answers.append(engine.run(case.inputs))
                    advance(1)
        except (InputError, RunError) as error:
            failures.append(f"the source runs on the validation inputs, but {error}")
        else:
            judgement = judge.judge(reference.cases, answers)
            allowed = math.inf if judge.lossy else judge.gates.max_abs_error or 0.0
            failures += judgement.failures + check_limits(engine.run, probes, allowed)
            with progress.stage(f"Time {target}"):
                latency = time_at_opt(engine.run, signature, reference, thorough=limit_ms is not None)
            record = {
                "gates": [verdict.to_json() for verdict in judgement.verdicts],
                "figures": {
                    output: {name: figure(each) for name, each in measures.items()}
                    for output, measures in judgement.figures.items()
                },
                "latency": asdict(latency),
            }
        machine = describe_machine(engine)

    inaccurate = bool(failures)
    if limit_ms is not None and (timed := record["latency"]):
        passed = timed["p99_ms"] <= limit_ms
        gate = {
            "gate": "max_latency_ms",
            "output": None,
            "limit": limit_ms,
            "default": False,
            "passed": passed,
        }
        record["gates"].append(gate | {"value": timed["p99_ms"], "interval": list(timed["p99_interval_ms"])})
        if not passed:
            failures.append(
                f"max_latency_ms: p99 is {timed['p99_ms']:.3g} ms, and the limit is {limit_ms:g} ms"
            )
    rows = sum(signature.count_rows(case.inputs) for case in reference.cases)
    ungated = [
        f"No gate reads the output {name!r}. Add `min_cosine` or `max_abs_error`, which read every output"
        for name in judge.ungated()
    ]
    record = {
        "status": "failed" if failures else "passed",
        "failures": failures,
        "diagnosis": LATENCY_ADVICE if failures and not inaccurate else None,
        "data": {
            "description": reference.description,
            "rows": rows,
            "synthetic": reference.synthetic,
            "notes": reference.notes + ungated,
        },
        **record,
        "shapes": [probe.sizes for probe in probes],
        "machine": machine,
        "date": datetime.now(UTC).isoformat(timespec="seconds"),
    }
    return Outcome(record, answers, inaccurate)


def time_at_opt(
    run: Callable[[Batch], object], signature: Signature, reference: Reference, *, thorough: bool = False
) -> Latency:
    """On synthetic inputs at the `opt` shapes or, for a model that refuses those, on a batch of its data."""
    batches = timing_batches(signature)
    seconds, most_runs = (5.0, 2000) if thorough else (1.0, 300)
    try:
        return measure(run, batches, signature.count_rows(batches[0]), seconds=seconds, most_runs=most_runs)
    except (InputError, ModelError, RunError):
        batch = reference.cases[0].inputs
        return measure(run, [batch], signature.count_rows(batch), seconds=seconds, most_runs=most_runs)


def describe_machine(engine: Engine) -> dict[str, Any]:
    info = Path("/proc/cpuinfo")
    lines = info.read_text().splitlines() if info.exists() else []
    names = (line.partition(":")[2].strip() for line in lines if line.startswith("model name"))
    return {
        "cpu": next(names, platform.processor() or platform.machine()),
        "system": f"{platform.system()} {platform.machine()}",
        "threads": engine.threads,
        "vector_path": engine.stats()["vector_path"],
        "onnxruntime": onnxruntime.__version__,
    }
