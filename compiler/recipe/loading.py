"""Reads a recipe file, and reports all that is wrong with it at once, each fault with its line."""

from __future__ import annotations

import contextlib
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from tensorsmith.compiler.recipe import names
from tensorsmith.compiler.recipe.checks import check_recipe
from tensorsmith.compiler.recipe.file import RecipeFile
from tensorsmith.compiler.recipe.sections import Recipe
from tensorsmith.compiler.recipe.table_checks import LOG_KEY
from tensorsmith.compiler.recipe.unsupported import find_unsupported
from tensorsmith.errors import RecipeError
from tensorsmith.paths import expand_home
from tensorsmith.settings import values
from tensorsmith.settings.document import Document, Key
from tensorsmith.settings.explaining import explain
from tensorsmith.settings.files import read_document, together

_EXAMPLES = {
    "model": "model: {onnx: model.onnx}",
    "inputs": "inputs: {x: {dtype: float32, shape: [batch, 8]}}",
    "axes": "axes: {batch: {min: 1, opt: 16, max: 256}}",
    "data": "data: {validation: validation.npz}",
    "passes": "passes: {quantize: {weights: int8}}",
    "quantize": "quantize: {weights: int8}, or quantize: auto",
    "auto": "auto: {goal: smallest}",
    "block_sizes": "block_sizes: {head: 64}",
    "layers": "layers: {head: fp16}",
    "skip": "skip: [head]",
    "quantize_tables": "quantize_tables: {default: int8}",
    "place_tables": "place_tables: {access_log: log/, memory: 256MiB}",
    "tables": "tables: {user: fp16}",
    "targets": "targets: {cpu: {}}",
    "validate": "validate: {min_cosine: 0.999}",
}
_START = "'tensorsmith init MODEL' writes one to start from"


def load_recipe(path: str | Path, *, with_data: bool = True) -> RecipeFile:
    """Without `with_data`, the data that the recipe names need not be there."""
    path = expand_home(path)
    document = read_document(path, "recipe", _START)
    if not isinstance(document.content, dict):
        found = "empty" if document.content is None else f"{values.show(document.content)}, not a mapping"
        raise RecipeError(f"{path}:1: the recipe is {found}. It needs at least the key model; {_START}")
    content: dict[str, Any] = dict(document.content)
    folder = path.absolute().parent
    if content.get("name") is None:
        content["name"] = names.safe_name(folder.resolve().name if path.stem == "recipe" else path.stem)
    lines = _with_target_lines(document)
    # A fault in the form of `targets` is found again, and reported, with the others below.
    with contextlib.suppress(ValueError):
        if content.get("targets") is not None:
            content["targets"] = names.targets(content["targets"])

    errors = list(find_unsupported(content))
    refused = [error.key for error in errors]
    try:
        recipe = Recipe.model_validate(content, by_name=False)
    except ValidationError as invalid:
        errors += [
            e
            for e in explain(invalid, Recipe, _EXAMPLES)
            if not any(e.key[: len(key)] == key for key in refused)
        ]
        raise together(path, errors, lines) from None
    file = RecipeFile(path, folder, recipe, lines)
    if errors := errors or [
        e for e in check_recipe(file) if with_data or not (e.key[0] == "data" or e.key == LOG_KEY)
    ]:
        raise together(path, errors, lines)
    return file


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
