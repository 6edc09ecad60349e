"""How the timed runs were distributed, for the source and each target that ran."""

from __future__ import annotations

from tensorsmith.compiler.report.charts.frame import SHARES, Plot, fitting_scale
from tensorsmith.compiler.report.records import Record
from tensorsmith.units import format_ms


def latency_plot(title: str, latencies: Record, *, has_source: bool) -> str:
    """`latencies` has a record of `runtime.timing.Latency` by label. The source's comes first, and is grey."""
    curves = {label: _points(latency) for label, latency in latencies.items()}
    across = fitting_scale(time for points in curves.values() for time, _ in points)
    plot = Plot(across, SHARES, "Milliseconds", "Share of runs that took no longer")
    legend = []
    for number, (label, points) in enumerate(curves.items(), 0 if has_source else 1):
        kind, latency = f"series{number}", latencies[label]
        plot.curve(f"curve {kind}", points)
        plot.dot(kind, latency["p50_ms"], 0.5, f"{label}: p50 {format_ms(latency['p50_ms'])}")
        legend.append((kind, label))
    return plot.figure(title, f"{title}: the share of runs within each time", legend)


def _points(latency: Record) -> list[tuple[float, float]]:
    """Records without `percentiles_ms` still have three."""
    known = latency.get("percentiles_ms") or {rank: latency[f"p{rank}_ms"] for rank in ("50", "95", "99")}
    return sorted((time, int(rank) / 100) for rank, time in known.items())
