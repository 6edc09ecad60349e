"""Fills in the data that a search needs, and turns a plan into an ordinary recipe."""

from __future__ import annotations

import os
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import yaml

from tensorsmith.compiler.auto.units import Option, Plan, Unit
from tensorsmith.compiler.recipe import GENERATED, QuantizeSection, QuantizeTablesSection, Recipe, RecipeFile
from tensorsmith.passes import naming
from tensorsmith.passes.quantize.plan import DEFAULT_BLOCK_SIZES, WITHOUT_DATA
from tensorsmith.progress import Progress

RECIPE = "recipe.yaml"
"""In an artifact."""
HOLD_OUT = 0.5
DECODER_HOLD_OUT = 0.25
"""A decoder's every token is a sample, so less of its data is enough to judge by."""
HEADER = (
    "# The plan that `auto` chose, as an ordinary recipe. Compiling it gives the same engine, without a search.\n"
    "# Paths are relative to this file.\n"
)


def with_data(file: RecipeFile, progress: Progress, *, decodes: bool) -> RecipeFile:
    """A search needs data of its own. One file serves both keys, in different parts, and a decoder can write some."""
    data = file.recipe.data
    if not file.recipe.passes.searched:
        return file
    calibration = data.calibration or data.validation or (GENERATED if decodes else None)
    validation = data.validation or (None if calibration == GENERATED else calibration)
    if calibration == validation and bool(data.calibration) != bool(data.validation):
        progress.note(f"auto searches on one part of {calibration}, and is validated on another")
    given = {
        key: each for key, each in {"calibration": calibration, "validation": validation}.items() if each
    }
    return replace(file, recipe=file.recipe.model_copy(update={"data": data.model_copy(update=given)}))


def held_share(recipe: Recipe, *, decodes: bool) -> float:
    """The share of the calibration data that plans are checked on and do not learn from. 0 is all of it, too."""
    asked = recipe.passes.quantize
    if asked is None or not recipe.data.calibration:
        return 0.0
    if "quantize" not in recipe.passes.searched or asked.hold_out:
        return asked.hold_out or 0.0
    learns = asked.method is None or asked.method in WITHOUT_DATA
    return (DECODER_HOLD_OUT if decodes else HOLD_OUT) * learns


def resolve(file: RecipeFile, units: Sequence[Unit], plan: Plan, *, decodes: bool) -> RecipeFile:
    passes = file.recipe.passes
    chosen = [(unit, unit.options[number]) for unit, number in zip(units, plan, strict=True)]
    sections: dict[str, Any] = {"auto": None}
    if passes.quantize and "quantize" in passes.searched:
        layers = [
            (module, option) for unit, option in chosen if unit.kind == "layer" for module in unit.modules
        ]
        share = held_share(file.recipe, decodes=decodes)
        sections["quantize"] = _quantize(passes.quantize, dict(layers), share)
    if (asked := passes.quantize_tables) and "quantize_tables" in passes.searched:
        tables = {
            unit.name: option.precision for unit, option in chosen if unit.kind == "table" and unit.searched
        }
        written = {"default": "fp32", "tables": tables | asked.tables, "ratio": asked.ratio}
        narrows = {*tables.values(), *asked.tables.values()} - {"fp32"}
        sections["quantize_tables"] = QuantizeTablesSection.model_validate(written) if narrows else None
    return replace(file, recipe=file.recipe.model_copy(update={"passes": passes.model_copy(update=sections)}))


def to_yaml(file: RecipeFile, folder: Path) -> bytes:
    """The recipe as a file in `folder`."""
    content = file.recipe.model_dump(mode="json", by_alias=True, exclude_unset=True)
    # In a file, null asks for the default.
    passes = {key: False if each is None else each for key, each in content.pop("passes").items()}
    passes.pop("auto")
    for section, key, kind in _paths(content, passes):
        written, function = section[key], ""
        if kind == "torch":
            written, colon, name = written.rpartition(":")
            function = colon + name
        # What is no file is a hub id.
        if (path := file.resolve(written)).exists() and (kind, written) != ("calibration", GENERATED):
            place = path.resolve() if path.is_dir() else path.parent.resolve() / path.name
            section[key] = Path(os.path.relpath(place, folder.resolve())).as_posix() + function
    text = yaml.safe_dump(content | {"passes": passes}, sort_keys=False, allow_unicode=True)
    return (HEADER + text).encode()


def _paths(content: dict[str, Any], passes: dict[str, Any]) -> Iterator[tuple[dict[str, Any], str, str]]:
    """The mapping and key of each, and what it names."""
    adapters = content.get("adapters") or {}
    lora = adapters.get("lora", {})
    for section, keys in (
        (content["model"], ("torch", "weights", "hf", "onnx")),
        (content.get("data", {}), ("calibration", "validation")),
        (passes.get("place_tables") or {}, ("access_log",)),
        (adapters.get("router") or {}, ("torch", "weights")),
    ):
        yield from ((section, key, key) for key in keys if section.get(key))
    yield from ((lora, name, "adapter") for name in lora)


def _quantize(asked: QuantizeSection, chosen: dict[str, Option], hold_out: float) -> QuantizeSection | None:
    """It names every layer, since a role may otherwise widen one, and a name covers those below it."""
    narrow = Counter(option.precision for option in chosen.values() if option.precision != "fp32")
    if not narrow:
        return None
    written: dict[str, Any] = {"weights": narrow.most_common(1)[0][0], "activations": asked.activations}
    if any(option.block_size for option in chosen.values()):
        written |= {"method": asked.method, "block_size": asked.block_size, "hold_out": hold_out or None}
    written["layers"] = {module: option.precision for module, option in chosen.items()}
    sizes = {
        module: option.block_size
        for module, option in chosen.items()
        if option.block_size not in (0, asked.block_size or DEFAULT_BLOCK_SIZES.get(option.precision))
        or (option.block_size and any(naming.covers(pattern, module) for pattern in asked.block_sizes))
    }
    below = {
        module: option.block_size
        for module, option in chosen.items()
        if option.block_size and any(module.startswith(f"{name}.") for name in sizes)
    }
    return QuantizeSection.model_validate(written | {"block_sizes": sizes | below or None})
