"""`report.html`: one page that needs no script and no network, section by section."""

from __future__ import annotations

from html import escape
from importlib import resources

from tensorsmith.artifact import REPORT_MARK
from tensorsmith.artifact.manifest import Manifest
from tensorsmith.compiler.report import placement, search, tables
from tensorsmith.compiler.report.charts.bars import weight_bars
from tensorsmith.compiler.report.charts.hit_rates import hit_rate_plot
from tensorsmith.compiler.report.charts.latency import latency_plot
from tensorsmith.compiler.report.charts.plans import plan_plots
from tensorsmith.compiler.report.charts.ranks import rank_map
from tensorsmith.compiler.report.markup import badge, folded, grid, heading, items, paragraph, sections
from tensorsmith.compiler.report.records import Record
from tensorsmith.compiler.report.targets import builds
from tensorsmith.compiler.report.weights import summarise, weights_of

MOST_BARS = 24
ERROR_CAPTION = (
    "Rounding error is the RMS of what narrowing changed in the weights, over their own RMS. For a group it is "
    "the worst. The gates say what came of it in the outputs."
)


def render_report(manifest: Manifest, validation: Record) -> bytes:
    versions = ", ".join(f"{name} {version}" for name, version in manifest.versions.items())
    parts = [
        *_verdict(manifest, validation),
        *sections(tables.gates(validation)),
        *_latency(manifest, validation),
        *_search(manifest),
        *_weights(manifest),
        *_hit_rates(manifest),
        *sections(placement.table_storage(manifest)),
        *_splits(manifest, validation),
        *sections(builds(manifest)),
        *sections(make(manifest) for make in (tables.passes, tables.declined, tables.tensors)),
        heading("Build"),
        items([f"id {manifest.id}", versions]),
    ]
    style = resources.files(__package__).joinpath("style.css").read_text()
    return (
        '<!doctype html>\n<html lang="en"><head><meta charset="utf-8">'
        '<meta name="viewport" content="width=device-width, initial-scale=1">'
        f"<title>{escape(manifest.name)}{REPORT_MARK}<style>{style}</style></head>\n<body>\n"
        + "\n".join(parts)
        + "\n</body></html>\n"
    ).encode(errors="backslashreplace")


def _verdict(manifest: Manifest, validation: Record) -> list[str]:
    records = validation["targets"]
    parts = [
        f"<h1>{escape(manifest.name)}</h1>",
        "".join(badge(target, record["status"]) for target, record in records.items()),
        grid(tables.summary(manifest, validation)),
    ]
    for target, record in records.items():
        if record["failures"]:
            parts += [f'<h2 class="failed">{escape(target)} failed</h2>', items(record["failures"])]
            parts += [paragraph(record["diagnosis"] or "")]
    return [*parts, items(tables.remarks(manifest, validation))]


def _latency(manifest: Manifest, validation: Record) -> list[str]:
    if not (latencies := tables.latencies(manifest, validation)):
        return []
    title = "Time to the first token" if manifest.decoder else "Time for a batch"
    plot = latency_plot(title, latencies, has_source=bool(validation.get("source_latency")))
    return [heading("Latency"), plot, grid(tables.percentiles(latencies))]


def _search(manifest: Manifest) -> list[str]:
    if not (log := search.search_log(manifest)):
        return []
    details = (search.plans(log), search.sensitivity(log))
    return [
        heading("The search for a plan"),
        paragraph("Errors here are on calibration data. The gates above are on validation data."),
        *plan_plots(log),
        *(folded(table.title, grid(table)) for table in details if table.rows),
    ]


def _weights(manifest: Manifest) -> list[str]:
    if not (weights := weights_of(manifest)):
        return []
    shown = summarise(weights)[:MOST_BARS]
    parts = [heading("Layers and tables"), weight_bars(shown)]
    if len(shown) < len(weights):
        parts.append(folded(f"All {len(weights):,}, one by one", weight_bars(weights)))
    return parts + [paragraph(ERROR_CAPTION)] * any(each.error for each in weights)


def _hit_rates(manifest: Manifest) -> list[str]:
    log = placement.placement_log(manifest)
    if not log or not log["curve"]:
        return []
    parts = [
        heading("Hit rate against memory"),
        paragraph(placement.caption(log)),
        hit_rate_plot("All tables", log["curve"], log["memory"], log["hit_rate"]),
        folded("As figures", grid(placement.budgets(log))),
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
    return parts + [folded("Each table, against its own memory", "".join(own))] * (len(own) > 1)


def _splits(manifest: Manifest, validation: Record) -> list[str]:
    maps = [
        rank_map(name, target.split, validation["targets"][name].get("machine", {}).get("ranks", ()))
        for name, target in manifest.targets.items()
        if target.split and name in validation["targets"]
    ]
    return [heading("The split"), *maps] if maps else []
