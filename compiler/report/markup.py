"""Plain text and tables as HTML. Everything that is not already markup is escaped here."""

from __future__ import annotations

from collections.abc import Iterable
from html import escape

from tensorsmith.text_table import Table

STATUS_CLASSES = {"passed": "passed", "failed": "failed", "not executed": "untried", "not judged": "untried"}
MOST_OPEN_ROWS = 24
LONG_CELL = 40
WIDE_COLUMNS = 4


def heading(text: str) -> str:
    return f"<h2>{escape(text)}</h2>"


def paragraph(text: str) -> str:
    return f"<p>{escape(text)}</p>"


def items(lines: Iterable[str]) -> str:
    return "<ul>" + "".join(f"<li>{escape(line)}</li>" for line in lines) + "</ul>"


def badge(target: str, status: str) -> str:
    return f'<span class="badge {STATUS_CLASSES[status]}">{escape(target)}: {status}</span>'


def folded(summary: str, markup: str) -> str:
    return f"<details><summary>{escape(summary)}</summary>{markup}</details>"


def grid(table: Table) -> str:
    """On a phone, each row of a wide table becomes a card, in which a cell shows its column's title."""
    wide = len(table.header) >= WIDE_COLUMNS and all(table.header)
    titles = [f' data-title="{escape(title)}"' if wide else "" for title in table.header]
    head = "".join(f"<th>{escape(title)}</th>" for title in table.header)
    body = "\n".join(f"<tr>{''.join(map(_cell, row, titles))}</tr>" for row in table.rows)
    return f'<div class="scroll{" wide" * wide}"><table><tr>{head}</tr>\n{body}</table></div>'


def sections(tables: Iterable[Table]) -> list[str]:
    """Those that have rows. A long one starts folded."""
    return [
        heading(table.title)
        + (
            folded(f"{len(table.rows):,} rows", grid(table))
            if len(table.rows) > MOST_OPEN_ROWS
            else grid(table)
        )
        for table in tables
        if table.rows
    ]


def _cell(text: str, attributes: str) -> str:
    if kind := STATUS_CLASSES.get(text, "long" if len(text) > LONG_CELL else ""):
        attributes += f' class="{kind}"'
    return f"<td{attributes}>{escape(text)}</td>"
