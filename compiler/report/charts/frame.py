"""What every plot shares: its axes, its shapes and its legend."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from html import escape

WIDTH, HEIGHT = 340, 220
LEFT, RIGHT, TOP, BOTTOM = 48, 314, 26, 182
MOST_TICKS = 5


@dataclass(frozen=True)
class Scale:
    """The first and the last tick are the axis's ends."""

    ticks: Sequence[float]
    label: Callable[[float], str]
    logarithmic: bool = False

    def share(self, value: float) -> float:
        """How far along the axis `value` lies. One beyond an end lies at that end."""
        low, high = self.ticks[0], self.ticks[-1]
        value = min(max(value, low), high)
        return math.log(value / low, high / low) if self.logarithmic else (value - low) / (high - low)


SHARES = Scale((0, 0.25, 0.5, 0.75, 1), "{:.0%}".format)


def powers_scale(values: Iterable[float], label: Callable[[float], str], base: int = 10) -> Scale:
    """Logarithmic, over those of `values` that are positive."""
    powers = [math.log(value, base) for value in values if value > 0] or [0]
    low = math.floor(min(powers) + 1e-9)
    span = max(1, math.ceil(max(powers) - 1e-9) - low)
    step = math.ceil(span / (MOST_TICKS - 1))
    return Scale([float(base) ** power for power in range(low, low + span + step, step)], label, True)


def fitting_scale(values: Iterable[float]) -> Scale:
    """Logarithmic where the values span more than a factor of ten, and otherwise even, in round steps."""
    positive = [value for value in values if value > 0] or [1]
    low, high, label = min(positive), max(positive), "{:g}".format
    if high > 10 * low:
        return powers_scale(positive, label)
    least = max(high - low, high / 10) / (MOST_TICKS - 1)
    unit = 10.0 ** math.floor(math.log10(least))
    step = next(unit * factor for factor in (1, 2, 5, 10) if unit * factor >= least)
    first = math.floor(low / step)
    return Scale([step * n for n in range(first, max(first + 1, math.ceil(high / step)) + 1)], label)


class Plot:
    """`kind` is always a class of the page's style sheet. All other text is escaped here."""

    def __init__(self, across: Scale, up: Scale, across_title: str, up_title: str = "") -> None:
        self._across, self._up = across, up
        self._shapes: list[str] = []
        for tick in up.ticks:
            self.line("grid", LEFT, self.y(tick), RIGHT, self.y(tick))
            self.text(LEFT - 5, self.y(tick) + 4, "end", up.label(tick))
        for tick in across.ticks:
            self.line("grid", self.x(tick), TOP, self.x(tick), BOTTOM + 4)
            self.text(self.x(tick), BOTTOM + 16, "middle", across.label(tick))
        note = ", on a logarithmic scale" * across.logarithmic
        self.text((LEFT + RIGHT) / 2, HEIGHT - 5, "middle", across_title + note)
        if up_title:
            self.text(0, TOP - 14, "start", up_title)

    def x(self, value: float) -> float:
        return round(LEFT + (RIGHT - LEFT) * self._across.share(value), 1)

    def y(self, value: float) -> float:
        return round(BOTTOM - (BOTTOM - TOP) * self._up.share(value), 1)

    def line(self, kind: str, x1: float, y1: float, x2: float, y2: float) -> None:
        self._shapes.append(f'<line class="{kind}" x1="{x1}" y1="{y1}" x2="{x2}" y2="{y2}"/>')

    def text(self, x: float, y: float, anchor: str, text: str, kind: str = "label") -> None:
        self._shapes.append(
            f'<text class="{kind}" x="{x}" y="{y}" text-anchor="{anchor}">{escape(text)}</text>'
        )

    def curve(self, kind: str, points: Iterable[tuple[float, float]]) -> None:
        places = " ".join(f"{self.x(across)},{self.y(up)}" for across, up in points)
        self._shapes.append(f'<polyline class="{kind}" points="{places}"/>')

    def dot(self, kind: str, across: float, up: float, tip: str) -> None:
        place = f'cx="{self.x(across)}" cy="{self.y(up)}"'
        self._shapes.append(f'<circle class="{kind}" {place} r="4"><title>{escape(tip)}</title></circle>')

    def figure(self, title: str, described: str, legend: Iterable[tuple[str, str]] = ()) -> str:
        """`legend` has a kind and its meaning."""
        keys = "".join(f'<span><i class="{kind}"></i>{escape(text)}</span>' for kind, text in legend)
        return (
            f"<figure><figcaption>{escape(title)}</figcaption>"
            f'<svg viewBox="0 0 {WIDTH} {HEIGHT}" role="img" aria-label="{escape(described)}">'
            f'{"".join(self._shapes)}</svg><div class="legend">{keys}</div></figure>'
        )
