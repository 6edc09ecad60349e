"""One of the two artifacts that are compared, and the figures that its compile recorded."""

from __future__ import annotations

import json
from dataclasses import dataclass
from pathlib import Path

from tensorsmith.artifact import VALIDATION
from tensorsmith.artifact.manifest import Manifest, read_manifest
from tensorsmith.compiler.report.records import Record, measured


@dataclass(frozen=True)
class Side:
    folder: Path
    manifest: Manifest
    validation: Record

    @classmethod
    def read(cls, folder: Path) -> Side:
        manifest = read_manifest(folder)
        manifest.verify(folder, manifest.files)
        return cls(folder, manifest, json.loads((folder / VALIDATION).read_bytes()))

    def status(self, target: str) -> str:
        """After the latest validation."""
        return str(self.validation["targets"].get(target, {"status": "missing"})["status"])

    def record(self, target: str) -> Record:
        """The compile's, which rests on all the data. For a GPU that was absent, its graph's on the CPU."""
        return measured(self.validation.get("at_compile", self.validation["targets"])[target])

    def data(self, target: str) -> str:
        description, digest = self.record(target).get("data", {}).get("description"), self.digest(target)
        mark = f"sha256 {digest[:8]}…" if digest else "with no hash on record"
        return f"{description or 'no data'} ({mark})"

    def digest(self, target: str) -> str | None:
        """Of the inputs and labels that were judged, wherever they came from."""
        found: str | None = self.record(target).get("data", {}).get("sha256")
        return found


def same_data(a: Side, b: Side, target: str) -> bool:
    return a.digest(target) is not None and a.digest(target) == b.digest(target)
