"""Opens a settings file, finds the paths that it names, and lists its faults by line."""

from __future__ import annotations

import os
import unicodedata
from collections.abc import Iterable, Mapping
from pathlib import Path

from tensorsmith.errors import RecipeError
from tensorsmith.settings.decoding import NotTextError, decode_text
from tensorsmith.settings.document import Document, DocumentError, Key, parse_document

MAX_BYTES = 1 << 20
MOST_REPORTED = 20


def read_document(path: Path, kind: str, start: str) -> Document:
    """`kind` is what messages call the file, and `start` says how to get one."""
    try:
        with path.open("rb") as file:
            content = file.read(MAX_BYTES + 1)
    except IsADirectoryError:
        inside = min(path.glob("*.y*ml"), key=lambda found: (found.stem != kind, found), default=None)
        fix = f"Did you mean {inside}?" if inside else f"Name a YAML file; {start}"
        raise RecipeError(f"{path}: this is a folder, not a {kind}. {fix}") from None
    except FileNotFoundError:
        raise RecipeError(f"{path}: the {kind} does not exist. Check the path; {start}") from None
    except OSError as error:
        raise RecipeError(f"{path}: the {kind} cannot be read: {error.strerror}. Check the path") from None
    if path.suffix.lower() in (".onnx", ".safetensors", ".pt", ".py"):
        raise RecipeError(f"{path}: this is a model, not a {kind}. Name a YAML file; {start}")
    if len(content) > MAX_BYTES:
        raise RecipeError(
            f"{path}: the file is larger than the limit of {MAX_BYTES >> 20} MiB for a {kind}. "
            f"Check that it is the {kind}, and use globs rather than long lists"
        )
    try:
        return parse_document(decode_text(content)[0])
    except (NotTextError, DocumentError) as error:
        raise RecipeError(f"{path}:{error.line}: {error}") from None


def resolve(folder: Path, written: str) -> Path:
    """The path that `written` names. Windows' slashes and macOS's way with accents are tried second."""
    spellings = [written] + [
        unicodedata.normalize(form, written.replace("\\", "/")) for form in ("NFC", "NFD")
    ]
    # Unlike pathlib's, these functions do not raise on an unknown user or an impossible name.
    paths = [folder / os.path.expanduser(spelling) for spelling in spellings]  # noqa: PTH111
    return next(filter(os.path.exists, paths), paths[0])


def line_of(key: Key, lines: Mapping[Key, int]) -> int:
    """The line of `key` or, where the user left it out, of the nearest entry above it."""
    return next((lines[key[:length]] for length in range(len(key), -1, -1) if key[:length] in lines), 1)


def together(path: Path, errors: Iterable[RecipeError], lines: Mapping[Key, int]) -> RecipeError:
    ordered = sorted(errors, key=lambda error: (error.key not in lines, line_of(error.key, lines)))
    messages = [f"{path}:{line_of(error.key, lines)}: {error}" for error in ordered[:MOST_REPORTED]]
    if len(ordered) > MOST_REPORTED:
        messages.append(f"and {len(ordered) - MOST_REPORTED} more")
    return RecipeError("\n".join(messages), key=ordered[0].key)
