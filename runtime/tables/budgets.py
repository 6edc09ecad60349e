"""What a target's table files ask of a process's memory, which for a tiered table is far less than its size."""

from __future__ import annotations

from tensorsmith.artifact.manifest import Manifest, TableFileRecord, TargetRecord


def table_files(target: TargetRecord) -> list[TableFileRecord]:
    """Those of all its shards, and of the graphs that the host runs for a GPU."""
    return [table for graph in (*target.graphs(), *target.hosts()) for table in graph.table_files]


def has_tiered(target: TargetRecord) -> bool:
    return any(each.pinned_rows < each.rows for each in table_files(target))


def resident_bytes(target: TargetRecord) -> int:
    return sum(each.resident_bytes for each in table_files(target))


def file_bytes(target: TargetRecord) -> int:
    return sum(each.bytes for each in table_files(target))


def most_replicas(manifest: Manifest, target: str) -> int | None:
    """Each has its own cache, and on its own node its own pinned rows. None where `memory` sets no bound."""
    memory: int | None = next(
        (log["memory"] for log in manifest.passes if log["name"] == "place_tables"), None
    )
    each = resident_bytes(manifest.targets[target])
    return max(1, memory // each) if memory and each else None
