"""`report.html`: one page that needs no script and no network."""

from __future__ import annotations

from collections.abc import Iterable
from html import escape

from tensorsmith.artifact import REPORT_MARK
from tensorsmith.artifact.manifest import Manifest
from tensorsmith.compiler.report import placement, tables
from tensorsmith.compiler.report.plot import PLOT_STYLE, hit_rate_plot
from tensorsmith.compiler.report.records import Record
from tensorsmith.compiler.report.tables import Table
from tensorsmith.compiler.report.targets import builds

STYLE = """
:root { color-scheme: light dark; }
body { font: 15px/1.5 system-ui, sans-serif; max-width: 62rem; margin: 2rem auto; padding: 0 1rem; }
h2 { margin-top: 2rem; font-size: 1.15rem; }
.scroll { overflow-x: auto; }
table { border-collapse: collapse; font-variant-numeric: tabular-nums; }
th, td { text-align: left; vertical-align: top; padding: .3rem 1.2rem .3rem 0; border-bottom: 1px solid #8884; }
li, p { overflow-wrap: anywhere; white-space: pre-line; }
.passed { color: #1a8a3c; font-weight: 600; }
.failed { color: #d93025; font-weight: 600; }
"""


def render_report(manifest: Manifest, validation: Record) -> bytes:
    parts = [f"<h1>{escape(manifest.name)}</h1>", _grid(tables.summary(manifest, validation))]
    for target, record in validation["targets"].items():
        if record["failures"]:
            parts += [f'<h2 class="failed">{escape(target)} failed</h2>', _items(record["failures"])]
            parts += [f"<p>{escape(record['diagnosis'] or '')}</p>"]
    parts.append(_items(tables.remarks(manifest, validation)))
    details = (tables.tensors, tables.passes, tables.declined, tables.precisions)
    parts += _sections([*tables.gates(validation), *builds(manifest)])
    parts += _hit_rates(manifest)
    parts += _sections([*placement.table_storage(manifest), *(make(manifest) for make in details)])
    versions = ", ".join(f"{name} {version}" for name, version in manifest.versions.items())
    parts += ["<h2>Build</h2>", _items([f"id {manifest.id}", versions])]
    return (
        '<!doctype html>\n<html lang="en"><head><meta charset="utf-8">'
        '<meta name="viewport" content="width=device-width, initial-scale=1">'
        f"<title>{escape(manifest.name)}{REPORT_MARK}<style>{STYLE}{PLOT_STYLE}</style></head>\n<body>\n"
        + "\n".join(parts)
        + "\n</body></html>\n"
    ).encode(errors="backslashreplace")


def _sections(found: Iterable[Table]) -> list[str]:
    return [f"<h2>{escape(table.title)}</h2>\n{_grid(table)}" for table in found if table.rows]


def _hit_rates(manifest: Manifest) -> list[str]:
    log = placement.placement_log(manifest)
    if not log or not log["curve"]:
        return []
    parts = [
        "<h2>Hit rate against memory</h2>",
        f"<p>{escape(placement.caption(log))}</p>",
        hit_rate_plot("All tables", log["curve"], log["memory"], log["hit_rate"]),
        f"<details><summary>As figures</summary>{_grid(placement.budgets(log))}</details>",
    ]
    own = [
        hit_rate_plot(
            placement.label(each),
            each["curve"],
            None if each["pinned_rows"] is None else each["resident_bytes"],
            each["hit_rate"],
        )
        for each in log["tables"]
        if each["curve"]
    ]
    if len(own) > 1:
        parts.append(
            f"<details><summary>Each table, against its own memory</summary>{''.join(own)}</details>"
        )
    return parts


def _items(lines: Iterable[str]) -> str:
    return "<ul>" + "".join(f"<li>{escape(line)}</li>" for line in lines) + "</ul>"


def _grid(table: Table) -> str:
    def cell(text: str) -> str:
        return (
            f'<td class="{text}">{text}</td>' if text in ("passed", "failed") else f"<td>{escape(text)}</td>"
        )

    head = "".join(f"<th>{escape(title)}</th>" for title in table.header)
    body = "\n".join(f"<tr>{''.join(map(cell, row))}</tr>" for row in table.rows)
    return f'<div class="scroll"><table><tr>{head}</tr>\n{body}</table></div>'
