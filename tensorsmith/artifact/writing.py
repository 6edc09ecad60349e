"""Writes an artifact's small files so that it is whole at every moment."""

from __future__ import annotations

import hashlib
import json
import os
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

from tensorsmith.artifact import MANIFEST
from tensorsmith.artifact.manifest import FileRecord, Manifest

PARTIAL_SUFFIX = ".partial"


def to_json_bytes(content: object) -> bytes:
    return (json.dumps(content, indent=2, allow_nan=False) + "\n").encode()


def seal(folder: Path, manifest: Manifest) -> Manifest:
    """Writes `manifest` with the hash of every file now in `folder`."""
    names = sorted(path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file())
    files = {
        name: manifest.files.get(name) or FileRecord.of(folder / name) for name in names if name != MANIFEST
    }
    return _write_manifest(folder, replace(manifest, files=files))


def update(folder: Path, manifest: Manifest, contents: Mapping[str, bytes]) -> Manifest:
    """Replaces or adds files. The manifest admits both forms of each until all are in place."""
    incoming = {
        name: FileRecord(hashlib.sha256(data).hexdigest(), len(data)) for name, data in contents.items()
    }
    # An update that was cut off may have left its files in their new form.
    landed = {
        name: record
        for name, record in manifest.incoming.items()
        if (folder / name).is_file() and FileRecord.of(folder / name) == record
    }
    files = manifest.files | landed
    _write_manifest(folder, replace(manifest, files=files, incoming=incoming))
    for name, data in contents.items():
        write_atomically(folder / name, data)
    return _write_manifest(folder, replace(manifest, files=files | incoming, incoming={}))


def write_atomically(path: Path, data: bytes) -> None:
    partial = path.with_name(f".{path.name}.{os.getpid()}{PARTIAL_SUFFIX}")
    try:
        with partial.open("wb") as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def _write_manifest(folder: Path, manifest: Manifest) -> Manifest:
    write_atomically(folder / MANIFEST, to_json_bytes(manifest.to_json()))
    return manifest
