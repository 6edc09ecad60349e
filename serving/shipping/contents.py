"""The files of one version: which are copied from the artifact, and which are written."""

from __future__ import annotations

import hashlib
import json
import shutil
from dataclasses import dataclass, replace
from pathlib import Path

from tensorsmith.artifact import MANIFEST, REPORT, VALIDATION
from tensorsmith.artifact.manifest import FileRecord, Manifest
from tensorsmith.artifact.writing import to_json_bytes
from tensorsmith.errors import RunError
from tensorsmith.hashing import hash_json
from tensorsmith.progress import Advance
from tensorsmith.serving.shipping import ARTIFACT
from tensorsmith.serving.shipping.backends import ONNX_RUNTIME, PYTHON

MODEL_PY = b'''"""Runs the artifact beside this file. Triton's Python must have tensorsmith installed."""

from tensorsmith.serving.shipping.python_backend import TritonPythonModel

__all__ = ["TritonPythonModel"]
'''


@dataclass(frozen=True)
class Contents:
    source: Path
    copies: dict[str, str]
    """For each path within the version, the artifact's file."""
    records: dict[str, FileRecord]
    """By the artifact's names."""
    written: dict[str, bytes]

    @property
    def copied_bytes(self) -> int:
        return sum(self.records[name].bytes for name in self.copies.values())

    def engine_files(self) -> dict[str, FileRecord]:
        """Without the report, which `validate` rewrites."""
        return {path: self.records[name] for path, name in self.copies.items() if name != REPORT}

    def fingerprint(self) -> str:
        return hash_json({path: record.sha256 for path, record in self.engine_files().items()})

    def is_whole_in(self, version: Path) -> bool:
        return all((version / path).is_file() for path in self.written) and all(
            (version / path).is_file() and FileRecord.of(version / path) == record
            for path, record in self.engine_files().items()
        )

    def write(self, version: Path, advance: Advance) -> None:
        for path in (*self.copies, *self.written):
            (version / path).parent.mkdir(parents=True, exist_ok=True)
        for path, name in self.copies.items():
            if FileRecord.of(shutil.copyfile(self.source / name, version / path)) != self.records[name]:
                raise RunError(f"{self.source / name} changed while it was being copied. Ship it again")
            advance(self.records[name].bytes)
        for path, data in self.written.items():
            (version / path).write_bytes(data)


def list_contents(folder: Path, manifest: Manifest, target: str, backend: str) -> Contents:
    record = manifest.targets[target]
    # An update that was cut off leaves each of its files in either form.
    records = manifest.files | {
        name: FileRecord.of(folder / name) for name in manifest.incoming if name in manifest.files
    }
    if backend == PYTHON:
        return _artifact_of_one_target(folder, replace(manifest, files=records, incoming={}), target)
    if backend == ONNX_RUNTIME:
        copies = {name.removeprefix(f"{target}/"): name for name in manifest.files_of(target)}
    else:
        plans = record.gpu.plans if record.gpu else []
        copies = {f"{plan.gpu if len(plans) > 1 else 'model'}.plan": plan.file for plan in plans}
    return Contents(folder, copies, records, {})


def _artifact_of_one_target(folder: Path, manifest: Manifest, target: str) -> Contents:
    """Still a whole artifact, which `inspect` and `validate` take."""
    others = {name for other in manifest.targets if other != target for name in manifest.files_of(other)}
    kept = {name: record for name, record in manifest.files.items() if name not in others}
    copies = {f"{ARTIFACT}/{name}": name for name in kept if name != VALIDATION}
    # `__pycache__` is a file, so that Python writes no cache. A polling Triton would load the model again for one.
    written = {"model.py": MODEL_PY, "__pycache__": b""}
    if VALIDATION in kept:
        validation = json.loads((folder / VALIDATION).read_bytes())
        for key in validation.keys() & {"targets", "at_compile"}:
            validation[key] = {name: record for name, record in validation[key].items() if name == target}
        data = written[f"{ARTIFACT}/{VALIDATION}"] = to_json_bytes(validation)
        kept[VALIDATION] = FileRecord(hashlib.sha256(data).hexdigest(), len(data))
    alone = replace(manifest, targets={target: manifest.targets[target]}, files=kept)
    written[f"{ARTIFACT}/{MANIFEST}"] = to_json_bytes(alone.to_json())
    return Contents(folder, copies, manifest.files, written)
