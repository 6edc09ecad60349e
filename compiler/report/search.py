"""What `auto` measured, as tables of plain text."""

from __future__ import annotations

from tensorsmith.artifact.manifest import Manifest
from tensorsmith.compiler.report.charts.plans import MEANINGS, standing
from tensorsmith.compiler.report.records import Record
from tensorsmith.text_table import Table
from tensorsmith.units import format_bytes, format_figure, format_ms


def search_log(manifest: Manifest) -> Record | None:
    return next((log for log in manifest.passes if log["name"] == "auto"), None)


def plans(log: Record) -> Table:
    rows = [
        [
            plan["label"],
            format_bytes(plan["bytes"]),
            "" if plan["latency_ms"] is None else format_ms(plan["latency_ms"]),
            _figure(plan["error"]),
            MEANINGS[standing(plan)],
        ]
        for plan in log["plans"]
    ]
    return Table("Plans tried", ["Plan", "Size", "Latency", log["measure"], "Result"], rows)


def sensitivity(log: Record) -> Table:
    """The most sensitive come first."""
    entries = sorted(
        log["sensitivity"], key=lambda each: -max(filter(None, each["errors"].values()), default=0)
    )
    precisions = list(dict.fromkeys(name for each in entries for name in each["errors"]))
    rows = [
        [each["name"], each["chosen"], *(_figure(each["errors"].get(name)) for name in precisions)]
        for each in entries
    ]
    return Table(f"What each precision adds to {log['measure']}", ["Name", "Chosen", *precisions], rows)


def _figure(value: float | None) -> str:
    return "" if value is None else format_figure(value)
