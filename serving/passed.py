"""Keeps an engine that has not passed validation away from traffic."""

from __future__ import annotations

import json
from pathlib import Path

from tensorsmith.artifact import VALIDATION
from tensorsmith.artifact.manifest import Manifest
from tensorsmith.errors import ArtifactError


def require_passed(folder: Path, manifest: Manifest, target: str) -> None:
    status = "missing"
    if VALIDATION in manifest.files:
        manifest.verify(folder, [VALIDATION])
        status = (
            json.loads((folder / VALIDATION).read_bytes())["targets"].get(target, {}).get("status", status)
        )
    if status != "passed":
        raise ArtifactError(
            f"the target {target!r} of {folder} has not passed validation: its status is {status!r}. Run "
            f"`tensorsmith validate DIR --target {target}` where it can run, or give --allow-unvalidated"
        )
