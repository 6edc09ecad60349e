"""Solves for a plan, checks it by a real run, and corrects the budget until the plan just keeps its margin."""

from __future__ import annotations

import math
from dataclasses import replace

import numpy as np

from tensorsmith.compiler.auto.bench import Bench
from tensorsmith.compiler.auto.gauges import Reading
from tensorsmith.compiler.auto.recipes import resolve
from tensorsmith.compiler.auto.solver import Problem, least, total
from tensorsmith.compiler.auto.subject import Subject
from tensorsmith.compiler.auto.survey import probe_option
from tensorsmith.compiler.auto.timing import time_units
from tensorsmith.compiler.auto.units import Plan, find_units, other_bytes
from tensorsmith.compiler.recipe import AutoSection, RecipeFile
from tensorsmith.errors import GateError
from tensorsmith.progress import Progress
from tensorsmith.units import format_bytes

MOST_CHECKS = 4
AIM = 0.93
"""The strain that a plan is solved for, so that a slightly wrong estimate does not cost another check."""
WORTH_A_CHECK = 0.03
"""The share of its goal that a plan must promise to gain over one that already keeps its margin."""
REFITTING = 0.75
"""What GPTQ leaves of the probes' error, since it makes up for earlier layers in a whole plan and not in a probe."""
RETREATS = (2.0, 4.0, 100.0)
"""By how much the error is cut after each failed validation. They are fixed, so only pass or fail is learnt."""
TIME_MARGIN = 0.9


class Search:
    def __init__(self, subject: Subject, progress: Progress) -> None:
        self.subject, self._progress = subject, progress
        recipe = subject.file.recipe
        self.asked = recipe.passes.auto or AutoSection()
        self.notes: list[str] = []
        self.units = find_units(subject.model, recipe, self.notes)
        self.checked: dict[Plan, Reading] = {}
        self.rejected: list[Plan] = []
        """By validation."""
        self.other_bytes = other_bytes(subject.model, self.units)
        sizes = [np.array([option.bytes for option in unit.options], np.float64) for unit in self.units]
        limit, smallest = self.asked.max_size or math.inf, total(sizes, least(sizes))
        if smallest > limit:
            raise GateError(
                f"no plan fits max_size, which is {format_bytes(limit)}. The nearest has every layer and table "
                f"that auto may choose in its narrowest form, and takes about "
                f"{format_bytes(smallest + self.other_bytes)}. Raise max_size, or leave more to auto"
            )
        # The rest is only an estimate until a plan is built, so it rules none out.
        most_bytes = max(limit - self.other_bytes, smallest)

        self.bench = Bench(subject, self.units, progress)
        errors = self.bench.errors()
        self.timed = next(iter(recipe.targets)) == "cpu"
        times = [np.zeros(len(each)) for each in sizes]
        if self.timed:
            times = time_units(subject, self.units, self.bench.findings, self.bench.journal, progress)
        must_narrow = all(unit.options[0].precision == "fp32" for unit in self.units)
        tables = {number for number, unit in enumerate(self.units) if unit.kind == "table"}
        self.problem = Problem(self.asked.goal, sizes, times, errors, must_narrow, most_bytes, tables=tables)
        self.plan = self._settle(self._first_budget())
        self.bench.close()
        if self.bench.journal.reused:
            progress.note(f"Reused {self.bench.journal.reused} measurements from an earlier search")

    @property
    def file(self) -> RecipeFile:
        """The ordinary recipe of the present plan."""
        return self._resolve(self.plan)

    @property
    def can_retreat(self) -> bool:
        """Whether a truer plan is left to try, should validation find this one inaccurate."""
        return self._retreat() is not None

    def built(self, size: int) -> None:
        """Takes the real size of the present plan."""
        self.other_bytes = size - round(total(self.problem.bytes, self.plan))

    def revise(self, *, inaccurate: bool, bytes_over: int, slowness: float) -> bool:
        """Moves on to another plan after one that validation failed. False if there is none worth building.

        `slowness` is the latency over its limit.
        """
        problem, plan = self.problem, self.plan
        if len(self.rejected) >= len(RETREATS) or (inaccurate and not self.can_retreat):
            return False
        if bytes_over > 0:
            problem = replace(problem, most_bytes=total(problem.bytes, plan) - bytes_over)
        if slowness > 1 and self.timed and problem.goal != "fastest":
            problem = replace(problem, most_time=TIME_MARGIN * total(problem.time, plan) / slowness)
        if problem is self.problem and not inaccurate:
            return False
        self.problem = problem
        budget = total(problem.error, plan) * max(1, AIM / max(self.checked[plan].strain, 1e-9))
        found = self._retreat() if inaccurate else problem.solve(budget)
        if found is None or found == plan or found in self.rejected:
            return False
        if not inaccurate and total(problem.time, found) > problem.most_time:
            return False
        self.rejected.append(plan)
        self._check(found)
        self.plan = found
        return True

    def _first_budget(self) -> float:
        if self.asked.goal == "truest":
            return math.inf
        probes = tuple(unit.options.index(probe_option(unit)) for unit in self.units)
        recipe = self.subject.file.recipe
        quantize = recipe.passes.quantize
        refits = self.subject.decoder and quantize and quantize.method in (None, "gptq")
        strain = self.bench.guess().strain * (REFITTING if refits else 1)
        return total(self.problem.error, probes) * AIM / strain if strain else math.inf

    def _settle(self, budget: float) -> Plan:
        problem, best, ceiling, misses = self.problem, None, math.inf, 0
        for _ in range(MOST_CHECKS):
            plan = problem.solve(budget)
            worth = (1 - WORTH_A_CHECK) * total(problem.objective, best) if best else math.inf
            if plan in self.checked or total(problem.objective, plan) > worth:
                break
            strain, error = self._check(plan).strain, total(problem.error, plan)
            if strain <= 1:
                best = plan
            else:
                ceiling, misses = min(ceiling, error), misses + 1
            # Some of the error is not the plan's, such as a narrow cache's, so each further miss retreats further.
            haste = 2.0 ** max(0, misses - 1) if best is None else 1
            budget = min(error * AIM / haste / strain if strain else math.inf, AIM * ceiling)
        if best is None and self._check(truest := problem.truest()).strain <= 1:
            return truest
        return best or min(self.checked, key=lambda plan: self.checked[plan].strain)

    def _retreat(self) -> Plan | None:
        if self.asked.goal == "truest" or len(self.rejected) >= len(RETREATS):
            return None
        error = total(self.problem.error, self.plan)
        plan = self.problem.solve(error / RETREATS[len(self.rejected)])
        return plan if total(self.problem.error, plan) < AIM * error else None

    def _check(self, plan: Plan) -> Reading:
        if plan not in self.checked:
            title = f"Check plan {len(self.checked) + 1}"
            reading = self.checked[plan] = self.bench.check(self._resolve(plan), title)
            size = format_bytes(total(self.problem.bytes, plan) + self.other_bytes)
            self._progress.note(
                f"Plan {len(self.checked)}: {size}, {self.bench.gauge.measure} {reading.error:.3g}, which is "
                f"{reading.strain:.0%} of what the gates allow with a margin"
            )
        return self.checked[plan]

    def _resolve(self, plan: Plan) -> RecipeFile:
        return resolve(self.subject.file, self.units, plan, decodes=self.subject.decoder is not None)
