"""Accuracy against latency and against size, for the plans that `auto` tried."""

from __future__ import annotations

from tensorsmith.compiler.report.charts.frame import LEFT, RIGHT, Plot, fitting_scale
from tensorsmith.compiler.report.records import Record
from tensorsmith.units import format_figure

MEANINGS = {
    "estimated": "estimated, not run",
    "misses": "misses",
    "meets": "meets the gates",
    "chosen": "chosen",
}
"""In the order of drawing, so that the chosen plan lies on top."""


def plan_plots(log: Record) -> list[str]:
    largest = max(plan["bytes"] for plan in log["plans"])
    unit, size = ("MiB", 1 << 20) if largest >= 1 << 20 else ("KiB", 1 << 10)
    plots = (
        _plot(log, "Error against latency", "latency_ms", 1, "Milliseconds"),
        _plot(log, "Error against size", "bytes", size, unit),
    )
    return [plot for plot in plots if plot]


def standing(plan: Record) -> str:
    if plan["chosen"]:
        return "chosen"
    return "estimated" if not plan["measured"] else "meets" if plan["meets"] else "misses"


def _plot(log: Record, title: str, key: str, divisor: float, unit: str) -> str:
    plans = [plan for plan in log["plans"] if plan[key] is not None and plan["error"] is not None]
    if not plans:
        return ""
    limit = log["limit"]
    up = fitting_scale([*(plan["error"] for plan in plans), limit or 0])
    plot = Plot(fitting_scale(plan[key] / divisor for plan in plans), up, unit, log["measure"])
    legend = []
    for kind, meaning in MEANINGS.items():
        for plan in (found := [plan for plan in plans if standing(plan) == kind]):
            tip = f"{plan['label']}: {format_figure(plan['error'])}"
            plot.dot(kind, plan[key] / divisor, plan["error"], tip)
        legend += [(kind, meaning)] * bool(found)
    if limit:
        plot.line("budget", LEFT, plot.y(limit), RIGHT, plot.y(limit))
        legend.append(("budget", f"limit: {format_figure(limit)}"))
    return plot.figure(title, f"{title}, for {len(plans)} plans", legend)
