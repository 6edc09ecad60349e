"""How embedding tables are stored, as tables of plain text: the formats of their rows, and what is in memory."""

from __future__ import annotations

from tensorsmith.artifact.manifest import Manifest
from tensorsmith.compiler.report.records import Record
from tensorsmith.text_table import Table
from tensorsmith.units import format_bytes


def table_storage(manifest: Manifest) -> list[Table]:
    """Only those that have rows."""
    return [table for make in (_placements, _formats) if (table := make(manifest)).rows]


def placement_log(manifest: Manifest) -> Record | None:
    return next((log for log in manifest.passes if log["name"] == "place_tables"), None)


def label(placed: Record) -> str:
    return str(placed["name"]) + ("" if placed["rank"] is None else f" (rank {placed['rank']})")


def caption(log: Record) -> str:
    chosen = (
        f"Every row is in memory, which takes {format_bytes(log['resident_bytes'])}"
        if log["memory"] is None
        else f"The recipe gives each process {format_bytes(log['memory'])}"
    )
    return (
        "The share of lookups that read nothing from a file, for each value of place_tables.memory. It is learned "
        f"on the access log's earlier part and measured on its later part. {chosen}. The least budget is "
        f"{format_bytes(log['minimum'])}."
    )


def budgets(log: Record) -> Table:
    rows = [[format_bytes(point["memory"]), percent(point["hit_rate"])] for point in log["curve"]]
    return Table("Budgets", ["Memory", "Hit rate"], rows)


def percent(share: float | None) -> str:
    """Only all is 100%, and only none is 0%."""
    if share is None:
        return ""
    return ">99.9%" if 0.999 < share < 1 else "<0.1%" if 0 < share < 0.001 else f"{share:.1%}"


def _placements(manifest: Manifest) -> Table:
    log = placement_log(manifest)
    rows = [
        [
            label(each),
            f"{each['rows']:,}",
            each["format"],
            format_bytes(each["file_bytes"]),
            format_bytes(each["resident_bytes"]),
            "all" if each["pinned_rows"] is None else f"{each['pinned_rows']:,}",
            f"{each['cached_rows']:,}",
            percent(each["hit_rate"]),
            each["order"] + (f", {each['ordered_rows']:,} rows" if each["ordered_rows"] else ""),
            each["layout"],
        ]
        for each in (log["tables"] if log else ())
    ]
    header = [
        "Table",
        "Rows",
        "Precision",
        "File",
        "Memory",
        "Pinned",
        "Cached",
        "Hit rate",
        "Order",
        "Layout",
    ]
    return Table("Placed tables", header, rows)


def _formats(manifest: Manifest) -> Table:
    rows = []
    for table in (table for log in manifest.passes for table in log.get("by_use", ())):
        count, lookups = (sum(each[key] for each in table["formats"]) for key in ("rows", "lookups"))
        for each in table["formats"]:
            unseen = table["unseen"] if each is table["formats"][-1] else 0
            rows.append(
                [
                    table["name"],
                    each["format"],
                    f"{each['rows']:,}" + (f" ({unseen:,} never seen)" if unseen else ""),
                    percent(each["rows"] / count if count else None),
                    percent(each["lookups"] / lookups if lookups else None),
                ]
            )
    return Table("Precision by use", ["Table", "Format", "Rows", "Share of rows", "Share of lookups"], rows)
