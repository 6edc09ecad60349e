"""Validates one target of an artifact, as it lies on disk, and gives its entry in `validation.json`."""

from __future__ import annotations

import math
import platform
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

import onnxruntime

from tensorsmith.compiler.validation.adapters.exams import AdapterExams
from tensorsmith.compiler.validation.adapters.marking import AdapterMarks, mark_adapters
from tensorsmith.compiler.validation.exam import Exam, Marked
from tensorsmith.compiler.validation.gates import Judge
from tensorsmith.compiler.validation.opening import open_to_validate
from tensorsmith.errors import InputError, RunError
from tensorsmith.progress import Progress
from tensorsmith.runtime.engine import Engine

LATENCY_ADVICE = (
    "No layer is at fault for latency. Try `quantize` or `quantize_tables`, a smaller `opt` under `axes`, or "
    "more CPUs; or raise `max_latency_ms`"
)
DEVICE_FACTS = ("gpu", "tensorrt")
"""How the keys of `Engine.stats` begin that name a GPU and its software."""


@dataclass(frozen=True)
class Outcome:
    record: dict[str, Any]
    marked: Marked | None
    """None if the engine failed to run."""
    inaccurate: bool
    """Whether anything but latency failed."""
    base_failed: bool
    """Whether it did so without an adapter."""
    parts: dict[str | None, Marked]
    """For each of `AdapterExams.parts`."""


def validate_target(
    folder: Path,
    target: str,
    judge: Judge,
    exam: Exam[Any],
    progress: Progress,
    known_failures: Sequence[str] = (),
    adapters: AdapterExams | None = None,
    just_hashed: bool = False,
) -> Outcome:
    as_served = judge.gates.max_latency_ms is not None
    with open_to_validate(folder, target, progress, as_served=as_served, just_hashed=just_hashed) as opened:
        engine, notes = opened
        outcome = validate_engine(engine, target, judge, exam, progress, known_failures, adapters)
    outcome.record["data"]["notes"] += notes
    return outcome


def validate_engine(
    engine: Engine,
    title: str,
    judge: Judge,
    exam: Exam[Any],
    progress: Progress,
    known_failures: Sequence[str] = (),
    adapters: AdapterExams | None = None,
    *,
    timed: bool = True,
) -> Outcome:
    limit_ms = judge.gates.max_latency_ms
    record: dict[str, Any] = {"gates": [], "figures": {}, "latency": None}
    failures: list[str] = []
    marked, further = None, AdapterMarks({}, {}, [], [])
    try:
        with progress.stage(f"Validate {title}", 1) as advance:
            marked = exam.mark(engine, judge, advance)
    except (InputError, RunError) as error:
        failures.append(f"the source runs on the validation inputs, but {error}")
    else:
        judgement = marked.judgement
        allowed = math.inf if judge.rounds else judge.gates.max_abs_error or 0.0
        failures += judgement.failures + exam.check_limits(engine, allowed)
        record |= judgement.to_json()
        try:
            if timed:
                with progress.stage(f"Time {title}"):
                    record |= exam.time(engine, thorough=limit_ms is not None)
        except RunError as error:
            failures.append(f"while it was timed, {error}")
        if adapters:
            further = mark_adapters(engine, title, adapters, judge, marked, progress)

    base = further.record.get("base")
    base_failed = bool(base["failures"] if base else failures)
    failures = [*known_failures, *failures, *further.failures]
    inaccurate = bool(failures)
    if limit_ms is not None and (latency := record["latency"]):
        record["gates"].append(gate := latency_gate(limit_ms, latency))
        if not gate["passed"]:
            failures.append(
                f"max_latency_ms: p99 is {gate['value']:.3g} ms, and the limit is {limit_ms:g} ms"
            )
    data = exam.data()
    ungated = [
        f"No gate reads the output {name!r}. Add `min_cosine` or `max_abs_error`, which read every output"
        for name in judge.ungated()
    ]
    record = {
        "status": "failed" if failures else "passed",
        "failures": failures,
        "diagnosis": LATENCY_ADVICE if failures and not inaccurate else None,
        "data": data | {"notes": data["notes"] + ungated + further.notes},
        **record,
        **further.record,
        "shapes": exam.shapes(),
        "machine": describe_machine(engine),
        "date": datetime.now(UTC).isoformat(timespec="seconds"),
    }
    return Outcome(record, marked, inaccurate, base_failed, further.marked)


def latency_gate(limit_ms: float, latency: dict[str, Any] | None) -> dict[str, Any]:
    """Without a `latency`, it is not judged."""
    gate = {"gate": "max_latency_ms", "output": None, "limit": limit_ms, "default": False}
    if latency is None:
        return gate | {"passed": None, "value": None, "interval": [None, None]}
    p99 = latency["p99_ms"]
    return gate | {"passed": p99 <= limit_ms, "value": p99, "interval": list(latency["p99_interval_ms"])}


def describe_machine(engine: Engine) -> dict[str, Any]:
    stats = engine.stats()
    info = Path("/proc/cpuinfo")
    lines = info.read_text().splitlines() if info.exists() else []
    names = (line.partition(":")[2].strip() for line in lines if line.startswith("model name"))
    return {
        "cpu": next(names, platform.processor() or platform.machine()),
        "system": f"{platform.system()} {platform.machine()}",
        "threads": engine.threads,
        "vector_path": stats["vector_path"],
        "onnxruntime": onnxruntime.__version__,
        **({"ranks": _seats(stats["ranks"])} if "ranks" in stats else {}),
        **{
            key: value
            for key, value in stats.items()
            if key.startswith(DEVICE_FACTS) and isinstance(value, str)
        },
    }


def _seats(ranks: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """Hosts are numbered, since an artifact travels and their names should not."""
    hosts = list(dict.fromkeys(rank["host"] for rank in ranks))
    return [
        {"host": hosts.index(rank["host"]), "nodes": rank["numa"]["nodes"], "cpus": rank["numa"]["cpus"]}
        for rank in ranks
    ]
