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
        description = self.record(target).get("data", {}).get("description", "no data")
        digests = self._data_hashes()
        return f"{description} (sha256 {digests[0][:8]}…)" if digests else str(description)

    def data_identity(self, target: str) -> object:
        """The files' contents count, and not their names."""
        data = self.record(target).get("data", {})
        return data.get("rows"), data.get("tokens"), self._data_hashes() or data.get("description")

    def _data_hashes(self) -> list[str]:
        if (named := self.manifest.recipe["data"]["validation"]) is None:
            return []
        return sorted(
            digest for name, digest in self.manifest.sources.items() if Path(name).is_relative_to(named)
        )


def same_data(a: Side, b: Side, target: str) -> bool:
    return a.data_identity(target) == b.data_identity(target)
