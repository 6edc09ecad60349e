"""Reads the names that only a recipe has: of the model, its axes and its targets."""

from __future__ import annotations

import re
import unicodedata

from tensorsmith.settings.values import as_switch, show, text

MAX_NAME = 100


def dimension(value: object) -> int | str:
    if isinstance(value, str) and value.isidentifier() and value != "None":
        return value
    if re.fullmatch(r"0*[1-9][0-9]{0,17}", str(value)):
        return int(str(value))
    raise ValueError(
        f"is {show(value)}. Write a size of 1 or more, or for an axis that varies a name such as batch"
    )


def model_name(value: object) -> str:
    name = unicodedata.normalize("NFC", text(value))
    if name != safe_name(name):
        raise ValueError(
            f"is {show(name)}, which cannot name a folder and be part of a URL. Use at most {MAX_NAME} "
            f"letters, digits, spaces and . _ + -, as in {safe_name(name)!r}"
        )
    return name


def safe_name(wanted: str) -> str:
    name = re.sub(r"(?:[^\w.+ -]|\.{2,})+", "-", unicodedata.normalize("NFC", wanted))
    # File systems count bytes.
    return name.encode()[:240].decode(errors="ignore")[:MAX_NAME].lstrip(".+ -").rstrip(". ") or "model"


def targets(value: object) -> object:
    """Takes one name or a list as well as a mapping, and gives a mapping with names in lower case."""
    if value == "":
        return {"cpu": {}}
    pairs: list[tuple[object, object]] = []
    for item in value if isinstance(value, list) else [value]:
        if isinstance(item, dict):
            pairs += item.items()
        else:
            pairs += [(name.strip(), {}) for name in text(item).split(",")]
    found = {str(name).lower(): {} if body is None or as_switch(body) else body for name, body in pairs}
    if not found:
        raise ValueError("names no target. Name any of cpu, onnx, cuda and tensorrt, or remove the key")
    if len(found) < len(pairs):
        raise ValueError("names a target twice. Keep one of the two")
    return found
