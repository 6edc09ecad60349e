"""Hit rate against memory as inline SVG. It is drawn at a phone's width, and grows from there."""

from __future__ import annotations

import math
from collections.abc import Sequence
from html import escape

from tensorsmith.compiler.report.placement import percent
from tensorsmith.compiler.report.records import Record
from tensorsmith.units import format_bytes

WIDTH, HEIGHT = 340, 220
LEFT, RIGHT, TOP, BOTTOM = 40, 314, 26, 182
MOST_TICKS = 4

PLOT_STYLE = """figure { display: inline-block; vertical-align: top; width: 100%; max-width: 30rem; margin: .5rem 0; }
figcaption { font-weight: 600; overflow-wrap: anywhere; }
svg { width: 100%; font-size: 11px; fill: currentColor; }
svg .grid { stroke: #8884; }
svg .curve { fill: none; stroke: #2b7de0; stroke-width: 2; stroke-linejoin: round; }
svg .budget { fill: #c9640a; }
svg line.budget { stroke: #c9640a; stroke-dasharray: 4 3; }
"""


def hit_rate_plot(title: str, curve: Sequence[Record], budget: int | None, hit_rate: float | None) -> str:
    """Memory is on a logarithmic axis. Without a `budget`, the mark is where everything is resident."""
    chosen = curve[-1]["memory"] if budget is None else budget
    reached = curve[-1]["hit_rate"] if budget is None else hit_rate
    low = math.floor(math.log2(max(1, min(curve[0]["memory"], chosen))))
    high = max(low + 1, math.ceil(math.log2(max(1, curve[-1]["memory"], chosen))))

    def x(memory: int) -> float:
        return round(LEFT + (RIGHT - LEFT) * (math.log2(max(1, memory)) - low) / (high - low), 1)

    def y(share: float) -> float:
        return round(BOTTOM - (BOTTOM - TOP) * share, 1)

    shapes = []
    for share in (0, 0.25, 0.5, 0.75, 1):
        shapes.append(_line("grid", LEFT, y(share), RIGHT, y(share)))
        shapes.append(_text(LEFT - 5, y(share) + 4, "end", f"{share:.0%}"))
    for power in range(low, high + 1, math.ceil((high - low) / MOST_TICKS)):
        shapes.append(_line("grid", x(2**power), TOP, x(2**power), BOTTOM + 4))
        shapes.append(_text(x(2**power), BOTTOM + 16, "middle", format_bytes(2**power).replace(".0", "")))
    shapes.append(_text((LEFT + RIGHT) / 2, HEIGHT - 5, "middle", "Memory, on a logarithmic scale"))
    points = " ".join(f"{x(point['memory'])},{y(point['hit_rate'])}" for point in curve)
    shapes.append(f'<polyline class="curve" points="{points}"/>')

    mark = f"{'All resident' if budget is None else 'Budget'}: {format_bytes(chosen)}"
    shapes.append(_line("budget", x(chosen), TOP - 7, x(chosen), BOTTOM))
    if reached is not None:
        mark += f", {percent(reached)} hits"
        shapes.append(f'<circle class="budget" cx="{x(chosen)}" cy="{y(reached)}" r="4"/>')
    anchor = ("start", "middle", "end")[min(2, int(3 * (x(chosen) - LEFT) / (RIGHT - LEFT)))]
    shapes.append(f'<g class="budget">{_text(x(chosen), TOP - 12, anchor, mark)}</g>')
    described = escape(f"{title}: hit rate against memory. {mark}")
    return (
        f"<figure><figcaption>{escape(title)}</figcaption>"
        f'<svg viewBox="0 0 {WIDTH} {HEIGHT}" role="img" aria-label="{described}">{"".join(shapes)}</svg></figure>'
    )


def _line(kind: str, x1: float, y1: float, x2: float, y2: float) -> str:
    return f'<line class="{kind}" x1="{x1}" y1="{y1}" x2="{x2}" y2="{y2}"/>'


def _text(x: float, y: float, anchor: str, text: str) -> str:
    return f'<text x="{x}" y="{y}" text-anchor="{anchor}">{escape(text)}</text>'
