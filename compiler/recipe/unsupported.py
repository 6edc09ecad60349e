"""The keys and values of the recipe format that this version refuses, because their feature is not built."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from tensorsmith.errors import RecipeError
from tensorsmith.settings.document import Key

# The key, the value, and what to do instead.
UNSUPPORTED: tuple[tuple[str, str, str], ...] = (
    ("targets.cpu.compute", "fp16", "Use fp32; passes.quantize can still store weights as fp16"),
    ("targets.onnx.compute", "fp16", "Use fp32; passes.quantize can still store weights as fp16"),
)


def find_unsupported(content: dict[str, Any]) -> Iterator[RecipeError]:
    for pattern, refused, fix in UNSUPPORTED:
        for key, value in _entries(content, pattern.split("."), ()):
            if str(value).lower() == refused:
                yield RecipeError(f"{pattern}: {refused} is not supported in this version. {fix}", key=key)


def _entries(content: object, pattern: list[str], key: Key) -> Iterator[tuple[Key, object]]:
    if not pattern:
        yield key, content
    elif isinstance(content, dict):
        for name, value in content.items():
            if pattern[0] == name:
                yield from _entries(value, pattern[1:], (*key, name))
