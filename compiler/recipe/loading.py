"""Reads a recipe file, and reports all that is wrong with it at once, each fault with its line."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from tensorsmith.compiler.recipe import values
from tensorsmith.compiler.recipe.checks import check_recipe
from tensorsmith.compiler.recipe.decoding import NotTextError, decode_text
from tensorsmith.compiler.recipe.document import Document, DocumentError, Key, parse_document
from tensorsmith.compiler.recipe.explaining import explain
from tensorsmith.compiler.recipe.file import RecipeFile, line_of
from tensorsmith.compiler.recipe.sections import Recipe
from tensorsmith.compiler.recipe.unsupported import find_unsupported
from tensorsmith.errors import RecipeError

MAX_BYTES = 1 << 20
_MAX_REPORTED = 20
_START = "'tensorsmith init MODEL' writes one to start from"


def load_recipe(path: str | Path, *, with_data: bool = True) -> RecipeFile:
    """Without `with_data`, the data that the recipe names need not be there."""
    path = Path(os.path.expanduser(path))  # noqa: PTH111 (pathlib's raises on an unknown user)
    document = _read(path)
    if not isinstance(document.content, dict):
        found = "empty" if document.content is None else f"{values.show(document.content)}, not a mapping"
        raise RecipeError(f"{path}:1: the recipe is {found}. It needs at least the key model; {_START}")
    content: dict[str, Any] = dict(document.content)
    folder = path.absolute().parent
    if content.get("name") is None:
        content["name"] = values.safe_name(folder.resolve().name if path.stem == "recipe" else path.stem)
    lines = _with_target_lines(document)
    # A fault in the form of `targets` is found again, and reported, with the others below.
    with contextlib.suppress(ValueError):
        if content.get("targets") is not None:
            content["targets"] = values.targets(content["targets"])

    errors = list(find_unsupported(content))
    refused = [error.key for error in errors]
    try:
        recipe = Recipe.model_validate(content, by_name=False)
    except ValidationError as invalid:
        errors += [e for e in explain(invalid) if not any(e.key[: len(key)] == key for key in refused)]
        raise _together(path, errors, lines) from None
    file = RecipeFile(path, folder, recipe, lines)
    if errors := errors or [e for e in check_recipe(file) if with_data or e.key[0] != "data"]:
        raise _together(path, errors, lines)
    return file


def _read(path: Path) -> Document:
    try:
        with path.open("rb") as file:
            content = file.read(MAX_BYTES + 1)
    except IsADirectoryError:
        inside = min(path.glob("*.y*ml"), key=lambda found: (found.stem != "recipe", found), default=None)
        fix = f"Did you mean {inside}?" if inside else f"Name a YAML file; {_START}"
        raise RecipeError(f"{path}: this is a folder, not a recipe. {fix}") from None
    except FileNotFoundError:
        raise RecipeError(f"{path}: the recipe does not exist. Check the path; {_START}") from None
    except OSError as error:
        raise RecipeError(f"{path}: the recipe cannot be read: {error.strerror}. Check the path") from None
    if path.suffix.lower() in (".onnx", ".safetensors", ".pt", ".py"):
        raise RecipeError(f"{path}: this is a model, not a recipe. Name a YAML file; {_START}")
    if len(content) > MAX_BYTES:
        raise RecipeError(
            f"{path}: the file is larger than the limit of {MAX_BYTES >> 20} MiB for a recipe. "
            "Check that it is the recipe, and use globs rather than long lists"
        )
    try:
        return parse_document(decode_text(content)[0])
    except (NotTextError, DocumentError) as error:
        raise RecipeError(f"{path}:{error.line}: {error}") from None


def _with_target_lines(document: Document) -> dict[Key, int]:
    """Errors name a target in lower case, also where it was written otherwise or in a list."""
    lines = dict(document.lines)
    for key, line in document.lines.items():
        if key[:1] == ("targets",) and len(key) > 1:
            rest = key[1:]
            if isinstance(key[1], int):
                item = document.content["targets"][key[1]]
                rest = (item,) if isinstance(item, str) else key[2:]
            if rest:
                lines["targets", str(rest[0]).lower(), *rest[1:]] = line
    return lines


def _together(path: Path, errors: Iterable[RecipeError], lines: dict[Key, int]) -> RecipeError:
    ordered = sorted(errors, key=lambda error: (error.key not in lines, line_of(error.key, lines)))
    messages = [f"{path}:{line_of(error.key, lines)}: {error}" for error in ordered[:_MAX_REPORTED]]
    if len(ordered) > _MAX_REPORTED:
        messages.append(f"and {len(ordered) - _MAX_REPORTED} more")
    return RecipeError("\n".join(messages), key=ordered[0].key)
