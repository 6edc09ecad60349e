"""Size and error by layer and table, as a list with two bars in each row."""

from __future__ import annotations

from collections.abc import Sequence
from html import escape

from tensorsmith.compiler.report.weights import Weight
from tensorsmith.units import format_bytes


def weight_bars(weights: Sequence[Weight]) -> str:
    largest = max(1, *(max(each.bytes_before, each.bytes_after) for each in weights))
    worst = max(each.error or 0 for each in weights)
    rows = [_row("head", "Name", "Size, before and after", "Rounding error" if worst else "")]
    for each in weights:
        size = _bar(("before", each.bytes_before / largest), ("after", each.bytes_after / largest))
        if each.bytes_after != each.bytes_before:
            size += f"{format_bytes(each.bytes_before)} → "
        error = _bar(("error", each.error / worst)) + f"{each.error:.2%}" if each.error else ""
        name = f"{escape(each.name)} <small>{escape(each.precision)}</small>"
        rows.append(_row("row", name, size + format_bytes(each.bytes_after), error))
    return f'<div class="bars">{"".join(rows)}</div>'


def _row(kind: str, *cells: str) -> str:
    return f'<div class="{kind}">{"".join(f"<div>{cell}</div>" for cell in cells)}</div>\n'


def _bar(*parts: tuple[str, float]) -> str:
    fills = "".join(f'<i class="{kind}" style="width:{share:.1%}"></i>' for kind, share in parts)
    return f'<span class="bar">{fills}</span>'
