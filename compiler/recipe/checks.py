"""What a recipe must satisfy beyond each value being valid: keys that need one another, and files that exist."""

from __future__ import annotations

import itertools
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Literal

from tensorsmith.compiler.recipe.adapter_checks import check_adapters
from tensorsmith.compiler.recipe.auto_checks import check_auto
from tensorsmith.compiler.recipe.file import RecipeFile
from tensorsmith.compiler.recipe.quantize_checks import check_quantize
from tensorsmith.compiler.recipe.sections import GENERATED, Recipe
from tensorsmith.compiler.recipe.table_checks import LOG_KEY, check_tables
from tensorsmith.errors import RecipeError
from tensorsmith.settings.values import suggest
from tensorsmith.split import MOST_RANKS


def check_recipe(file: RecipeFile) -> Iterator[RecipeError]:
    yield from _check_model(file.recipe)
    yield from _check_axes(file.recipe)
    yield from check_adapters(file.recipe)
    yield from check_quantize(file.recipe)
    yield from check_auto(file.recipe)
    yield from check_tables(file.recipe)
    yield from _check_pool(file.recipe)
    yield from _check_split(file.recipe)
    yield from _check_targets(file.recipe)
    yield from _check_needs_for_data(file.recipe)
    yield from _check_files(file)


def is_hub_id(text: str) -> bool:
    return re.fullmatch(r"(\w[\w.-]{0,95}/)?\w[\w.-]{0,95}", text, re.ASCII) is not None


def _check_model(recipe: Recipe) -> Iterator[RecipeError]:
    model = recipe.model
    kinds = [kind for kind in ("torch", "hf", "onnx") if getattr(model, kind)]
    if len(kinds) != 1:
        yield RecipeError(
            f"model names {' and '.join(kinds) or 'no source'}. Give exactly one of torch, hf and onnx",
            key=("model", *kinds[-1:]),
        )
    elif model.torch and not recipe.inputs:
        yield RecipeError(
            "a torch model needs inputs, one for each argument of forward(). "
            "Add them, as in inputs: {x: {dtype: float32, shape: [batch, 8]}}",
            key=("model", "torch"),
        )
    elif not model.torch:
        for key, given in ((("model", "weights"), model.weights), (("inputs",), recipe.inputs)):
            if given:
                yield RecipeError(
                    f"{'.'.join(key)} is for torch models only: an {kinds[0]} model brings its own. "
                    "Remove the key",
                    key=key,
                )


def _check_axes(recipe: Recipe) -> Iterator[RecipeError]:
    named = sorted({axis for spec in recipe.inputs.values() for axis in spec.shape if isinstance(axis, str)})
    for name, axis in recipe.axes.items():
        if recipe.model.torch and recipe.inputs and name not in named:
            yield RecipeError(
                f"no input has an axis named {name!r}. {suggest(name, named)}"
                f"Named axes: {', '.join(named) or 'none'}",
                key=("axes", name),
            )
        for (low, small), (high, large) in itertools.pairwise(axis.model_dump(exclude_none=True).items()):
            if small > large:
                yield RecipeError(
                    f"axes.{name} has {low} {small} above {high} {large}. Keep min <= opt <= max",
                    key=("axes", name, low),
                )


def _check_pool(recipe: Recipe) -> Iterator[RecipeError]:
    if (pool := recipe.passes.page_kv) and pool.memory and pool.blocks:
        yield RecipeError(
            "page_kv has both memory and blocks, which each set the pool's size. Keep one of the two",
            key=("passes", "page_kv", "blocks"),
        )


def _check_split(recipe: Recipe) -> Iterator[RecipeError]:
    if (split := recipe.passes.split) is None:
        return
    key = ("passes", "split")
    group = split.model_dump(exclude={"pipeline"}, exclude_none=True)
    ranks = max(group.values(), default=1) * (split.pipeline or 1)
    if len(set(group.values())) > 1:
        given = " and ".join(f"{kind}: {size}" for kind, size in group.items())
        yield RecipeError(
            f"split has {given}, which spread over one group of ranks. Make them equal, or remove one",
            key=(*key, list(group)[-1]),
        )
    elif ranks == 1:
        yield RecipeError(
            "split asks for one rank, which changes nothing. Set tensor, pipeline, expert or tables to 2 or "
            "more, or remove the key",
            key=key,
        )
    elif ranks > MOST_RANKS:
        yield RecipeError(f"split asks for {ranks:,} ranks. The limit is {MOST_RANKS:,}", key=key)


def _check_targets(recipe: Recipe) -> Iterator[RecipeError]:
    for name, target in recipe.targets.items():
        for key in ("gpus", "workspace") if name != "tensorrt" else ():
            if getattr(target, key) is not None:
                yield RecipeError(
                    f"{key} is for the tensorrt target only, not for {name}. Remove the key",
                    key=("targets", name, key),
                )


def _check_needs_for_data(recipe: Recipe) -> Iterator[RecipeError]:
    data, gates, quantize = recipe.data, recipe.gates, recipe.passes.quantize
    # A search takes its data from the validation file, if that is the only one.
    calibrates = data.calibration or (recipe.passes.searched and data.validation)
    if quantize and quantize.hold_out and not calibrates:
        yield RecipeError(
            "hold_out has no calibration data to hold out. Set data.calibration, or remove it",
            key=("passes", "quantize", "hold_out"),
        )
    if quantize and quantize.method in ("smooth", "awq", "gptq") and not calibrates:
        yield RecipeError(
            f"method: {quantize.method} needs calibration data. Set data.calibration (for a decoder it may be "
            f"{GENERATED}), or use method: search",
            key=("passes", "quantize", "method"),
        )
    if gates.max_metric_drop is not None and gates.metric is None:
        yield RecipeError(
            "max_metric_drop needs a metric. Add metric: accuracy, auc or perplexity",
            key=("validate", "max_metric_drop"),
        )
    elif gates.metric != "perplexity" and (gates.max_metric_drop or 0) > 1:
        yield RecipeError(
            f"max_metric_drop is {gates.max_metric_drop:g}, but {gates.metric} is at most 1. Write 0.01 for one point",
            key=("validate", "max_metric_drop"),
        )
    splits = recipe.passes.searched and data.calibration not in (None, GENERATED)
    if gates.metric and not (data.validation or splits):
        needed = "text" if gates.metric == "perplexity" else "data with labels"
        yield RecipeError(
            f"metric: {gates.metric} needs validation {needed}. Set data.validation",
            key=("validate", "metric"),
        )
    if data.samples and not (data.calibration or data.validation):
        yield RecipeError(
            "data.samples has no data to sample. Set data.calibration or data.validation, or remove it",
            key=("data", "samples"),
        )


def _check_files(file: RecipeFile) -> Iterator[RecipeError]:
    model, data = file.recipe.model, file.recipe.data
    yield from _check_function(file, ("model", "torch"), model.torch)
    yield from _check_folder_or_id(file, ("model", "hf"), model.hf)
    yield from _check_path(file, ("model", "weights"), model.weights, "file")
    yield from _check_path(file, ("model", "onnx"), model.onnx, "file")
    if data.calibration != GENERATED:
        yield from _check_path(file, ("data", "calibration"), data.calibration, None)
    yield from _check_path(file, ("data", "validation"), data.validation, None)
    if placing := file.recipe.passes.place_tables:
        yield from _check_path(file, LOG_KEY, placing.access_log, None)
    if adapters := file.recipe.adapters:
        for name, written in adapters.lora.items():
            yield from _check_folder_or_id(file, ("adapters", "lora", name), written)
        if router := adapters.router:
            yield from _check_function(file, ("adapters", "router", "torch"), router.torch)
            yield from _check_path(file, ("adapters", "router", "weights"), router.weights, "file")


def _check_function(file: RecipeFile, key: tuple[str, ...], written: str | None) -> Iterator[RecipeError]:
    if not written:
        return
    script, _, function = written.rpartition(":")
    if script and all(part.isidentifier() for part in function.split(".")):
        yield from _check_path(file, key, script, "file")
    else:
        yield RecipeError(
            f"{'.'.join(key)} is {written!r}. Write a file and a function, as in {key[-2]}.py:build", key=key
        )


def _check_folder_or_id(file: RecipeFile, key: tuple[str, ...], written: str | None) -> Iterator[RecipeError]:
    if written and (not is_hub_id(written) or os.path.exists(file.resolve(written))):  # noqa: PTH110
        yield from _check_path(file, key, written, "folder")


def _check_path(
    file: RecipeFile, key: tuple[str, ...], written: str | None, wanted: Literal["file", "folder"] | None
) -> Iterator[RecipeError]:
    if written is None:
        return
    path = file.resolve(written)
    subject = f"{'.'.join(key)} names {written!r}"
    if not os.access(path, os.F_OK):
        yield RecipeError(
            f"{subject}, which does not exist (looked for {path}). {suggest(path.name, _siblings(path))}"
            "Paths are relative to the recipe's folder",
            key=key,
        )
    elif not os.access(path, os.R_OK):
        yield RecipeError(f"{subject}, which cannot be read. Check its permissions", key=key)
    elif wanted and not (path.is_file() if wanted == "file" else path.is_dir()):
        yield RecipeError(f"{subject}, which is not a {wanted}. Name the {wanted} itself", key=key)


def _siblings(path: Path) -> list[str]:
    try:
        return [entry.name for entry in itertools.islice(path.parent.iterdir(), 1000)]
    except OSError:
        return []
