"""The artifact format: a folder's manifest, how it is checked, and how it is replaced."""

FORMAT_VERSION = 1

MANIFEST = "manifest.json"
VALIDATION = "validation.json"
REPORT = "report.html"
SAMPLE = "sample.npz"

REPORT_MARK = ": tensorsmith report</title>"
"""How the title of every report ends."""

TABLE_SUFFIX = ".table"
TABLE_SHARD_ROWS = 7
"""The rows of one shard of a table's cache, which grows by whole shards."""
TABLE_STAGING_BYTES = 16 << 10
"""Staging memory that a session needs once, if any of its tables has cold rows."""
