"""The artifact format: a folder's manifest, how it is checked, and how it is replaced."""

FORMAT_VERSION = 1

MANIFEST = "manifest.json"
VALIDATION = "validation.json"
REPORT = "report.html"
SAMPLE = "sample.npz"

REPORT_MARK = ": tensorsmith report</title>"
"""How the title of every report ends."""
