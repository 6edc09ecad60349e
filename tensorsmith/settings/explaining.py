"""Words pydantic's findings as a cause and a fix."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping
from typing import Any, get_args

from pydantic import ValidationError

from tensorsmith.errors import RecipeError
from tensorsmith.settings.document import Key
from tensorsmith.settings.section import Section
from tensorsmith.settings.values import show, suggest

_BOUNDS = {"greater_than": "above", "greater_than_equal": "at least", "less_than_equal": "at most"}


def explain(
    error: ValidationError, root: type[Section], examples: Mapping[str, str]
) -> Iterator[RecipeError]:
    """`examples` show how the keys with these names are written."""
    for finding in error.errors():
        key = tuple(part for part in finding["loc"] if part != "[key]")
        kind, value, context = finding["type"], finding["input"], finding.get("ctx", {})
        example = next((examples[part] for part in map(str, reversed(key)) if part in examples), "")
        if kind == "extra_forbidden":
            message = _unknown_key(key, root)
        elif kind == "literal_error":
            # Only a mapping's keys are checked this way, and the mapping is named for them.
            valid, kinds = re.findall("'(.*?)'", context["expected"]), str(key[-2])
            message = f"unknown {kinds[:-1]} {show(value)}. {suggest(value, valid)}Valid {kinds}: {', '.join(valid)}"
        elif kind == "missing":
            message = f"{_dotted(key)} is missing. Add it, as in {example}"
        elif kind == "value_error":
            message = f"{_dotted(key)} {context['error']}"
        elif kind in _BOUNDS:
            (bound,) = context.values()
            message = (
                f"{_dotted(key)} is {value}, which is out of range. It must be {_BOUNDS[kind]} {bound:g}"
            )
        else:
            wanted = "a list" if kind == "list_type" else "a mapping"
            message = f"{_dotted(key)} is {show(value)}, not {wanted}. Write it as in {example}"
        yield RecipeError(message, key=key)


def _unknown_key(key: Key, root: type[Section]) -> str:
    name = str(key[-1])
    sections = dict(_sections(root, ()))
    valid = next(
        keys
        for place, keys in sections.items()
        if len(place) == len(key) - 1 and all(a in ("NAME", b) for a, b in zip(place, key, strict=False))
    )
    homes = [
        f"under {_dotted(place)}" if place else "at the top" for place in sections if name in sections[place]
    ]
    hint = suggest(name, valid)
    if ":" in name:
        hint = "Put a space after the colon. "
    elif name.isdigit():
        hint = "If it is the end of a number, write that without a comma. "
    elif homes:
        hint += f"{name!r} belongs {' or '.join(homes)}: check the indentation. "
    where = f" in {_dotted(key[:-1])}" if key[:-1] else ""
    return f"unknown key {show(name)}{where}. {hint}Valid keys: {', '.join(valid)}"


def _sections(annotation: Any, place: Key) -> Iterator[tuple[Key, list[str]]]:
    """Each place that holds a section, and its keys. NAME stands for a name that the user chooses."""
    if isinstance(annotation, type) and issubclass(annotation, Section):
        fields = {field.alias or name: field.annotation for name, field in annotation.model_fields.items()}
        yield place, list(fields)
        for name, inner in fields.items():
            yield from _sections(inner, (*place, name))
    else:
        named = getattr(annotation, "__origin__", None) in (dict, list)
        for inner in get_args(annotation):
            yield from _sections(inner, (*place, "NAME") if named else place)


def _dotted(key: Key) -> str:
    return "".join(f"[{part}]" if isinstance(part, int) else f".{part}" for part in key).removeprefix(".")
