"""What the manifest, and an error, say of a search."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from tensorsmith.compiler.auto.recipes import RECIPE
from tensorsmith.compiler.auto.search import Search
from tensorsmith.compiler.auto.solver import knapsack, total
from tensorsmith.compiler.auto.units import Plan, Unit
from tensorsmith.passes.base import PassLog
from tensorsmith.passes.quantize.plan import DEFAULT_BLOCK_SIZES
from tensorsmith.signature import Array

NEIGHBOURS = (1 / 64, 1 / 16, 1 / 4, 1 / 2, 2, 4, 16)
"""Multiples of the chosen plan's error, at which the frontier is estimated for the report."""


@dataclass
class AutoLog(PassLog):
    goal: str = ""
    measure: str = ""
    limit: float | None = None
    """The error at which a plan just keeps its margin."""
    plans: list[dict[str, Any]] = field(default_factory=list)
    sensitivity: list[dict[str, Any]] = field(default_factory=list)


def log_of(search: Search, *, passed: bool) -> AutoLog:
    reading, estimate = search.checked[search.plan], total(search.problem.error, search.plan)
    # Estimates are scaled to agree with the real run of the chosen plan.
    scale = reading.error / estimate if estimate and reading.error else 1.0
    limit = reading.error / reading.strain if reading.strain and reading.error else None
    log = AutoLog("auto", goal=search.asked.goal, measure=search.bench.gauge.measure, limit=limit)
    log.notes = list(_notes(search, passed))
    for unit, number, errors in zip(search.units, search.plan, search.problem.error, strict=True):
        if unit.searched:
            log.applied[f"{unit.options[number].precision} {unit.kind}s"] += 1
            log.sensitivity.append(_sensitivity(unit, number, scale * errors))
    log.plans = [
        each | {"meets": passed} if each["chosen"] else each for each in _plans(search, scale, limit)
    ]
    return log


def describe(search: Search, plan: Plan) -> str:
    """Such as `3 int8 layers, 1 int4 table`."""
    chosen = ((unit, unit.options[number]) for unit, number in zip(search.units, plan, strict=True))
    counts = Counter((option.precision, unit.kind) for unit, option in chosen if unit.searched)
    ordered = sorted(counts.items(), key=lambda item: (item[0][1], -item[1]))
    return ", ".join(f"{count} {precision} {kind}{'s' * (count > 1)}" for (precision, kind), count in ordered)


def _notes(search: Search, passed: bool) -> Iterator[str]:
    reading, recipe = search.checked[search.plan], search.subject.file.recipe
    plan = describe(search, search.plan)
    if passed:
        yield f"auto chose {plan}, for the goal {search.asked.goal}. {RECIPE} has the plan"
    else:
        yield f"No plan met the gates. The nearest has {plan}, and is in the .nearest.yaml beside this report"
    yield f"auto searched on {search.bench.material.description}"
    yield from search.notes
    if search.timed:
        work = "one decoded token" if search.subject.decoder else "the opt shapes"
        yield f"A plan's latency is the time that one core spends in the searched layers and tables, for {work}"
    else:
        first = next(iter(recipe.targets))
        why = "widens its weights at load" if first == "onnx" else "was not timed, as no GPU target is"
        yield f"The {first} target {why}, so auto took fewer bytes to be faster. Errors were measured on the CPU"
    resolved = search.file.recipe.passes
    for name in recipe.passes.searched:
        if getattr(resolved, name) is None:
            yield f"{name} narrows nothing in this plan, since the goal and the gates were better served without"
    if reading.strain > 1:
        gate = max(reading.strains, key=lambda each: each.ratio).gate
        yield f"On the calibration data, this plan leaves less than the usual margin for {gate}"
    if count := len(search.rejected):
        yield (
            f"Validation failed {count} earlier plan{'s' * (count > 1)}, so its data had a say in the choice. "
            "Confirm this one on new data with `tensorsmith validate --data`"
        )


def _sensitivity(unit: Unit, chosen: int, errors: Array) -> dict[str, Any]:
    """Each precision is shown with its usual block size, or with the one that was chosen."""

    def distance(number: int) -> float:
        option = unit.options[number]
        return (
            -1 if number == chosen else abs(option.block_size - DEFAULT_BLOCK_SIZES.get(option.precision, 0))
        )

    shown = {
        unit.options[each].precision: each for each in sorted(range(len(errors)), key=distance, reverse=True)
    }
    return {
        "name": unit.name,
        "kind": unit.kind,
        "chosen": unit.options[chosen].precision,
        "block_size": unit.options[chosen].block_size or None,
        "errors": {unit.options[each].precision: float(errors[each]) for each in sorted(shown.values())},
    }


def _plans(search: Search, scale: float, limit: float | None) -> list[dict[str, Any]]:
    problem = search.problem
    cost = problem.bytes if problem.goal == "truest" else problem.objective
    error = total(problem.error, search.plan)
    frontier = filter(None, (knapsack(cost, problem.error, error * each) for each in NEIGHBOURS))
    plans = []
    for plan in dict.fromkeys([*search.checked, *frontier]):
        reading = search.checked.get(plan)
        found = reading.error if reading else scale * total(problem.error, plan)
        accurate = reading.strain <= 1 if reading else limit is None or found <= limit
        fits = total(problem.bytes, plan) <= problem.most_bytes and plan not in search.rejected
        plans.append(
            {
                "label": describe(search, plan),
                "bytes": round(total(problem.bytes, plan) + search.other_bytes),
                "latency_ms": total(problem.time, plan) if search.timed else None,
                "error": found,
                "measured": reading is not None,
                "meets": accurate and fits,
                "chosen": plan == search.plan,
            }
        )
    return plans
