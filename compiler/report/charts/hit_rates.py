"""Hit rate against memory, for choosing the tables' budget."""

from __future__ import annotations

from collections.abc import Sequence

from tensorsmith.compiler.report.charts.frame import BOTTOM, LEFT, RIGHT, SHARES, TOP, Plot, powers_scale
from tensorsmith.compiler.report.placement import percent
from tensorsmith.compiler.report.records import Record
from tensorsmith.units import format_bytes


def hit_rate_plot(title: str, curve: Sequence[Record], budget: int | None, hit_rate: float | None) -> str:
    """Without a `budget`, the mark is where everything is resident."""
    chosen = curve[-1]["memory"] if budget is None else budget
    reached = curve[-1]["hit_rate"] if budget is None else hit_rate
    sizes = (max(1, size) for size in (curve[0]["memory"], curve[-1]["memory"], chosen))
    plot = Plot(powers_scale(sizes, lambda size: format_bytes(size).replace(".0", ""), 2), SHARES, "Memory")
    plot.curve("curve", ((point["memory"], point["hit_rate"]) for point in curve))

    mark, x = f"{'All resident' if budget is None else 'Budget'}: {format_bytes(chosen)}", plot.x(chosen)
    plot.line("budget", x, TOP - 7, x, BOTTOM)
    if reached is not None:
        mark += f", {percent(reached)} hits"
        plot.dot("budget", chosen, reached, mark)
    anchor = ("start", "middle", "end")[min(2, int(3 * (x - LEFT) / (RIGHT - LEFT)))]
    plot.text(x, TOP - 12, anchor, mark, "budget")
    return plot.figure(title, f"{title}: hit rate against memory. {mark}")
