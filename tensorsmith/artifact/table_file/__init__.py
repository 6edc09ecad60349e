"""The file that holds one placed or `by_use` table. docs/table-store.md describes its bytes."""

from tensorsmith.artifact.table_file.census import geometry_of, resident_bytes, stored_bytes
from tensorsmith.artifact.table_file.geometry import (
    LEAST_CACHED,
    PROCESS_BYTES,
    Geometry,
    interleaves,
    rows_in_page,
)

__all__ = [
    "LEAST_CACHED",
    "PROCESS_BYTES",
    "Geometry",
    "geometry_of",
    "interleaves",
    "resident_bytes",
    "rows_in_page",
    "stored_bytes",
]
