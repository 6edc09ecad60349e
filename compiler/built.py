"""An artifact that is built and validated, and how it is then either put in its place or explained."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from tensorsmith.artifact import REPORT, VALIDATION
from tensorsmith.artifact.manifest import Manifest
from tensorsmith.artifact.staging import Staging
from tensorsmith.artifact.writing import seal, to_json_bytes, write_atomically
from tensorsmith.compiler.report.page import render_report
from tensorsmith.errors import GateError


@dataclass(frozen=True)
class Built:
    manifest: Manifest
    validation: dict[str, Any]
    files: dict[str, bytes]
    """What the artifact gains if it passed, by name."""
    opening: str = ""
    """What to say first if it failed."""

    @property
    def records(self) -> dict[str, dict[str, Any]]:
        """Each target's validation."""
        records: dict[str, dict[str, Any]] = self.validation["targets"]
        return records


def publish(built: Built, staging: Staging) -> Manifest:
    """Raises `GateError`, and leaves the destination as it was, if any target failed."""
    report = render_report(built.manifest, built.validation)
    failed_report = staging.destination.with_name(f"{staging.destination.name}.failed.html")
    if failed := {name: record for name, record in built.records.items() if record["status"] == "failed"}:
        write_atomically(failed_report, report)
        lines = [built.opening] if built.opening else []
        for name, record in failed.items():
            data = f" on {record['data']['description']}" if "data" in record else ""
            lines += [f"target {name} failed validation{data}:"]
            lines += [f"  - {failure}" for failure in record["failures"]] + [f"{record['diagnosis']}."]
        lines.append(f"Nothing was written to {staging.destination}. The report is at {failed_report}")
        raise GateError("\n".join(lines), report=failed_report)

    for name, content in (
        {VALIDATION: to_json_bytes(built.validation), REPORT: report} | built.files
    ).items():
        (staging.artifact / name).parent.mkdir(exist_ok=True)
        (staging.artifact / name).write_bytes(content)
    manifest = seal(staging.artifact, built.manifest)
    staging.commit()
    failed_report.unlink(missing_ok=True)
    return manifest
