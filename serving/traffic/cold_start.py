"""The general features in the cold-start file, for each scene and feature version."""

from __future__ import annotations

import itertools
import json
import tokenize
import zipfile
import zlib
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from tensorsmith.errors import DataError, InputError
from tensorsmith.serving.traffic.rows import Rows
from tensorsmith.settings.decoding import decode_text
from tensorsmith.signature import Batch

MOST_BYTES = 64 << 20
FORM = (
    'Write JSON such as {"history": [0, 0]}, or a list of entries such as {"scene": "feed", "feature_version": '
    '"v2", "inputs": {"history": [0, 0]}}, or save an .npz'
)

DAMAGE = (
    ValueError,
    RuntimeError,
    EOFError,
    SyntaxError,
    zipfile.BadZipFile,
    zlib.error,
    tokenize.TokenError,
)
"""What reading bad JSON or a bad archive raises. Deep nesting and encryption are a `RuntimeError`."""

Scope = tuple[str | None, str | None]
"""A scene and a feature version. None is any."""


@dataclass(frozen=True, eq=False)
class ColdFile:
    path: Path
    entries: dict[Scope, dict[str, object]]

    @classmethod
    def read(cls, path: Path) -> ColdFile:
        try:
            return cls(path, _entries(_content(path)))
        except OSError as error:
            raise DataError(f"{path} cannot be read: {error.strerror}. Check the path") from None
        except DAMAGE as error:
            raise DataError(f"{path}: {error}. {FORM}") from None

    def for_model(self, rows: Rows, version: str | None) -> ColdStart:
        """Entries for another version than the model's may have other shapes, and are left out."""
        try:
            cold = ColdStart(
                {
                    scope: rows.read(written)
                    for scope, written in self.entries.items()
                    if version is None or scope[1] in (None, version)
                }
            )
        except InputError as error:
            raise DataError(f"{self.path}: {error}") from None
        versions = [version] if version else dict.fromkeys(each for _, each in cold.entries)
        for scene, each in itertools.product(dict.fromkeys(scene for scene, _ in cold.entries), versions):
            try:
                rows.check_sizes(cold.features(scene, each))
            except InputError as error:
                raise DataError(
                    f"{self.path}: the entries for scene {scene!r} and feature version {each!r} do not fit "
                    f"together: {error}"
                ) from None
        return cold


@dataclass(frozen=True)
class ColdStart:
    entries: dict[Scope, Batch]

    def features(self, scene: str | None, version: str | None) -> Batch:
        """A scene's own entry overrides a version's, which overrides the general one, feature by feature."""
        found: Batch = {}
        for scope in ((None, None), (None, version), (scene, None), (scene, version)):
            found |= self.entries.get(scope, {})
        return found


def _content(path: Path) -> Any:
    too_large = ValueError(f"it holds more than the limit of {MOST_BYTES >> 20} MiB")
    if path.stat().st_size > MOST_BYTES:
        raise too_large
    if not zipfile.is_zipfile(path):
        return json.loads(decode_text(path.read_bytes())[0], object_pairs_hook=_without_repeats)
    with zipfile.ZipFile(path) as archive:
        if sum(each.file_size for each in archive.infolist()) > MOST_BYTES:
            raise too_large
    try:
        with np.load(path, allow_pickle=False) as arrays:
            return dict(arrays)
    except MemoryError:
        raise too_large from None


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    content: dict[str, Any] = {}
    for key, value in pairs:
        if key in content:
            raise ValueError(f"the key {key[:80]!r} is repeated")
        content[key] = value
    return content


def _entries(content: Any) -> dict[Scope, dict[str, object]]:
    if isinstance(content, dict) and not isinstance(content.get("inputs"), dict):
        content = {"inputs": content}
    entries: dict[Scope, dict[str, object]] = {}
    for number, entry in enumerate(content if isinstance(content, list) else [content], 1):
        if not isinstance(entry, dict) or not isinstance(entry.get("inputs"), dict) or not entry["inputs"]:
            raise ValueError(f"entry {number} has no features")
        if unknown := entry.keys() - {"scene", "feature_version", "inputs"}:
            raise ValueError(f"entry {number} has the unknown key {min(unknown)[:80]!r}")
        scene, version = (_name(entry.get(key), key, number) for key in ("scene", "feature_version"))
        if (scene, version) in entries:
            raise ValueError(f"entry {number} has the scene and feature version of an earlier one")
        entries[scene, version] = entry["inputs"]
    if not entries:
        raise ValueError("it has no entry")
    return entries


def _name(value: object, key: str, number: int) -> str | None:
    if value is not None and type(value) not in (str, int):
        raise ValueError(f"the {key} of entry {number} is not a string")
    return None if value is None else str(value) or None
