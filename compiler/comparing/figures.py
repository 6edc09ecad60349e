"""Figures of A and B in pairs: which way is worse, and which option limits it."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import asdict, dataclass
from typing import Any, Literal

from tensorsmith.compiler.comparing.sides import Side
from tensorsmith.compiler.report.tables import FIGURE_TITLES
from tensorsmith.units import format_bytes, format_figure, format_ms

SIZE, LATENCY, DIFFERENCE = "--max-size-increase", "--max-latency-increase", "--max-difference"
METRIC, KL, COSINE, AGREEMENT = (
    "--max-metric-drop",
    "--max-kl-increase",
    "--max-cosine-drop",
    "--max-agreement-drop",
)
ACCURACY_OPTIONS = (METRIC, KL, COSINE, AGREEMENT)
ACCURACY: dict[str, tuple[str | None, bool]] = {
    "auc": (METRIC, True),
    "accuracy": (METRIC, True),
    "perplexity": (METRIC, False),
    "top1_agreement": (AGREEMENT, True),
    "kl": (KL, False),
    "cosine": (COSINE, True),
    "abs_error": (None, False),
}
"""For each figure of a validation: its option, and whether more is better."""
FORMATS: dict[str, Callable[[float], str]] = {"bytes": format_bytes, "ms": format_ms, "": format_figure}


@dataclass(frozen=True)
class Figure:
    target: str
    name: str
    a: float
    b: float
    unit: Literal["bytes", "ms", ""] = ""
    """With a unit, changes and limits are shares of `a`. Without, they are absolute."""
    option: str | None = None
    more_is_better: bool = False
    limit: float | None = None

    @property
    def change(self) -> float:
        return self.b / max(self.a, 1e-12) - 1 if self.unit else self.b - self.a

    @property
    def passed(self) -> bool | None:
        """NaN never passes."""
        if self.limit is None:
            return None
        return (-self.change if self.more_is_better else self.change) <= self.limit

    def cells(self) -> list[str]:
        show = FORMATS[self.unit]
        change = f"{self.change:+.1%}" if self.unit else f"{self.change:+.3g}"
        limit = "" if self.limit is None else f"{100 * self.limit:g}%" if self.unit else f"{self.limit:g}"
        return [show(self.a), show(self.b), change if self.change else "", limit]

    def describe(self) -> str:
        a, b, change, limit = self.cells()
        return f"{self.target}: {self.name} went from {a} to {b} ({change}), and {self.option} is {limit}"

    def to_json(self) -> dict[str, Any]:
        numbers = {"a": self.a, "b": self.b, "change": self.change}
        finite = {name: value if math.isfinite(value) else None for name, value in numbers.items()}
        return asdict(self) | finite | {"passed": self.passed}


def size(target: str, a: Side, b: Side) -> Figure:
    return Figure(
        target, "Size", a.manifest.target_bytes(target), b.manifest.target_bytes(target), "bytes", SIZE
    )


def accuracy(target: str, a: Side, b: Side) -> list[Figure]:
    """Each artifact against its own source, for the base model and each adapter that both have."""
    first, second = a.record(target), b.record(target)
    parts = [("", first, second)]
    theirs = second.get("adapters", {})
    parts += [
        (f", adapter {name}", part, theirs[name])
        for name, part in first.get("adapters", {}).items()
        if name in theirs
    ]
    found = []
    for whose, one, other in parts:
        for output, measures in one.get("figures", {}).items():
            others = other.get("figures", {}).get(output, {})
            for name, (option, more_is_better) in ACCURACY.items():
                if name in measures and name in others:
                    x, y = (
                        math.nan if each[name]["value"] is None else each[name]["value"]
                        for each in (measures, others)
                    )
                    title = f"{FIGURE_TITLES[name]} of {output}{whose}"
                    found.append(Figure(target, title, x, y, "", option, more_is_better))
    return found


def recorded_latency(target: str, a: Side, b: Side) -> list[Figure]:
    """No option judges these, since they were taken at other times and perhaps on other machines."""
    first, second = a.record(target)["latency"], b.record(target)["latency"]
    if not (first and second):
        return []
    return [
        Figure(target, f"Recorded {rank}", first[f"{rank}_ms"], second[f"{rank}_ms"], "ms")
        for rank in ("p50", "p99")
    ]
