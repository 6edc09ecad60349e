"""Adds up what several executors' `stats` say of their tables: those of a rank's legs, of ranks, or of replicas."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

KEYS = "tables", "copied_tables"
"""Those in table files, and the ordinary ones that are copied into huge pages."""


def add_tables(stats: Iterable[Mapping[str, Any]]) -> dict[str, Any]:
    """Those of `KEYS` that any has. Numbers add up, and the first words stand."""
    totals: dict[str, dict[str, dict[str, Any]]] = {}
    for each in stats:
        for key in (key for key in KEYS if each.get(key)):
            tables = totals.setdefault(key, {})
            for name, figures in each[key].items():
                total = tables.setdefault(name, {})
                for figure, value in figures.items():
                    total[figure] = _add(total.get(figure), value)
    return totals


def _add(total: Any, value: Any) -> Any:
    if isinstance(total, int | float):
        return total + (value or 0)
    return value if total is None else total
