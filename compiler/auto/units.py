"""The layers and tables that get a precision, each with the options that the recipe and its targets leave it."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Literal, cast

import onnx_ir as ir

from tensorsmith.compiler.recipe import AUTO, QuantizeTablesSection, Recipe
from tensorsmith.compiler.stages import NOTHING_TO_DO, weight_plan
from tensorsmith.dialect import embedding_bag
from tensorsmith.dialect.table_formats import TableFormat, row_bytes
from tensorsmith.dialect.weight_formats import WeightFormat
from tensorsmith.errors import RecipeError
from tensorsmith.gpu import GPU_TARGETS
from tensorsmith.graph.builder import tensor_of
from tensorsmith.graph.checking import SMALL_ELEMENTS, skeleton
from tensorsmith.graph.files import CACHE_LINE, PAGE
from tensorsmith.graph.tensors import dims
from tensorsmith.passes import naming, ranges
from tensorsmith.passes.base import PassLog
from tensorsmith.passes.quantize.choices import Choice, choice_for, choose
from tensorsmith.passes.quantize.layers import Layer, find_layers
from tensorsmith.passes.quantize.plan import DEFAULT_BLOCK_SIZES, WIDTH_ORDER, WeightPlan
from tensorsmith.passes.quantize.roles import find_routers
from tensorsmith.passes.quantize_tables import RATIO
from tensorsmith.targets.gpu.layers.precisions import OLDEST_GPU
from tensorsmith.targets.tensorrt.builders import choose_builders

BLOCKS: dict[WeightFormat, tuple[int, ...]] = {"int8": (32, 64, 128, 256), "int4": (16, 32, 64, 128)}
UNIT_BYTES = 256
"""What quantizing adds to the graph for a unit."""
TABLE_FORMATS: tuple[TableFormat, ...] = ("fp32", "fp16", "int8", "int4", "int2")


@dataclass(frozen=True)
class Option:
    precision: str
    block_size: int
    """0 where the precision has no blocks."""
    bytes: int

    @property
    def label(self) -> str:
        return f"{self.precision}/{self.block_size}" if self.block_size else self.precision


@dataclass(frozen=True)
class Unit:
    """What one entry of a recipe sets: a table, or the weights of layers that were joined or share a name."""

    name: str
    kind: Literal["layer", "table"]
    modules: tuple[str, ...]
    weights: tuple[str, ...]
    """The initializers' names."""
    options: tuple[Option, ...]
    """From the widest. A unit that the recipe or its role fixes has one."""

    @property
    def searched(self) -> bool:
        return len(self.options) > 1


Plan = tuple[int, ...]
"""The number of each unit's option."""


def find_units(model: ir.Model, recipe: Recipe, notes: list[str]) -> list[Unit]:
    layers = find_layers(model.graph, recipe.model.onnx is not None)
    units = [*_layer_units(model, layers, recipe, notes), *_table_units(model, layers, recipe, notes)]
    for name, kind in (("quantize", "layer"), ("quantize_tables", "table")):
        if name in recipe.passes.searched and not any(each.kind == kind and each.searched for each in units):
            if kind == "table" and recipe.passes.quantize and any(layer.lookups for layer in layers):
                continue
            raise RecipeError(
                f"{name}: auto has nothing to choose: {NOTHING_TO_DO[name]}, but for any that are named or tied. "
                "Remove it from the recipe",
                key=("passes", name),
            )
    return units


def other_bytes(model: ir.Model, units: Sequence[Unit]) -> int:
    """About what a target's folder holds besides the units: the graph, and weights such as biases."""
    own = {weight for unit in units for weight in unit.weights}
    rest = (tensor_of(value) for name, value in model.graph.initializers.items() if name not in own)
    large = sum(_padded(each.nbytes) + CACHE_LINE for each in rest if each.size > SMALL_ELEMENTS)
    return large + skeleton(model).ByteSize() + UNIT_BYTES * len(units)


def stored_bytes(layer: Layer, choice: Choice) -> int:
    """With scales, an input scale if the method may make one, and the padding that a file has on average."""
    outputs, inputs = dims(layer.matrix)
    if choice.format in ("fp32", "fp16"):
        return _padded(outputs * inputs * (4 if choice.format == "fp32" else 2))
    codes = outputs * (-(-inputs // 2) if choice.format == "int4" else inputs)
    scales = 2 * outputs * -(-inputs // choice.block_size)
    return _padded(codes) + _padded(scales) + 4 * inputs * (choice.needs_data and not choice.shared)


def layer_choice(layer: Layer, option: Option, recipe: Recipe) -> Choice:
    """How `quantize` would store `layer`, in a recipe that gives all layers `option`."""
    format = cast(WeightFormat, option.precision)
    plan = replace(weight_plan(recipe), weights=format, block_sizes={})
    if option.block_size and not plan.by_row(format):
        plan = replace(plan, block_size=option.block_size)
    return choice_for(layer, format, plan, has_data=bool(recipe.data.calibration))


def _padded(size: int) -> int:
    return size + PAGE // 2 * (size >= 16 * PAGE)


def _layer_units(model: ir.Model, layers: list[Layer], recipe: Recipe, notes: list[str]) -> Iterator[Unit]:
    plan, from_onnx = weight_plan(recipe), recipe.model.onnx is not None
    if "quantize" not in recipe.passes.searched:
        fixed = choose(model, plan, PassLog(""), from_onnx=from_onnx, has_data=bool(recipe.data.calibration))
        for layer, choice in fixed:
            option = Option(choice.format, choice.block_size, stored_bytes(layer, choice))
            yield Unit(layer.name, "layer", tuple(layer.modules), (layer.key,), (option,))
        return
    routers, formats = {layer.key for layer in find_routers(model.graph, layers)}, _formats(recipe)
    for group in _by_shared_names(layers):
        modules = tuple(dict.fromkeys(module for layer in group for module in layer.modules))
        name = " + ".join(modules)
        if named := [plan.precision_of(module) for module in modules if plan.names(module)]:
            allowed = [max(named, key=WIDTH_ORDER.index)]
            if named != allowed * len(modules):
                notes.append(f"{name} are one product, which takes the widest asked of any: {allowed[0]}")
        elif any(layer.key in routers for layer in group):
            allowed = ["fp32"]
        else:
            largest = [ranges.peak(tensor_of(layer.weight)) for layer in group]
            unfit = ["fp16"] if any(map(ranges.why_not_fp16, largest)) else []
            allowed = [each for each in formats if each not in unfit]
            if reason := next(filter(None, map(ranges.why_not_finite, largest)), None):
                allowed = ["fp32"]
                notes.append(f"{name} stays in fp32: {reason}")
        options = (each for format in allowed for each in _options(group, modules, format, plan, recipe))
        yield Unit(name, "layer", modules, tuple(layer.key for layer in group), tuple(dict.fromkeys(options)))


def _formats(recipe: Recipe) -> list[WeightFormat]:
    gpus = []
    if target := recipe.targets.get("tensorrt"):
        gpus = [each.gpu for each in choose_builders(None if target.gpus is None else tuple(target.gpus))]
    too_old = any(int(gpu.removeprefix("sm")) < OLDEST_GPU["int4"] for gpu in gpus)
    return ["fp32", "fp16", "int8"] if too_old else ["fp32", "fp16", "int8", "int4"]


def _options(
    group: Sequence[Layer], modules: Sequence[str], format: WeightFormat, plan: WeightPlan, recipe: Recipe
) -> Iterator[Option]:
    sizes: Sequence[int] = (0,)
    if format in DEFAULT_BLOCK_SIZES:
        asked = plan.asked_block_size(modules)
        # GPUs and shards are particular about blocks, and their cost there is not measured.
        free = not (asked or recipe.passes.split or set(recipe.targets) & set(GPU_TARGETS))
        usual = (asked or DEFAULT_BLOCK_SIZES[format],)
        inputs = max(dims(layer.matrix)[1] for layer in group)
        wanted = BLOCKS.get(format, usual) if free else usual
        sizes = [replace(plan, block_size=size).block_size_for(format, inputs) for size in wanted]
    for size in sizes:
        bare = Option(format, size, 0)
        yield replace(bare, bytes=sum(stored_bytes(each, layer_choice(each, bare, recipe)) for each in group))


def _by_shared_names(layers: Sequence[Layer]) -> list[list[Layer]]:
    groups: dict[str, list[Layer]] = {}
    for layer in layers:
        earlier = {id(groups[module]): groups[module] for module in layer.modules if module in groups}
        joined = [*(each for group in earlier.values() for each in group), layer]
        groups.update((module, joined) for each in joined for module in each.modules)
    return list({id(group): group for group in groups.values()}.values())


def _table_units(model: ir.Model, layers: list[Layer], recipe: Recipe, notes: list[str]) -> Iterator[Unit]:
    asked = recipe.passes.quantize_tables or QuantizeTablesSection(default="fp32")
    tables: dict[ir.Value, dict[str, None]] = {}
    for node in filter(embedding_bag.matches, model.graph):
        for each in embedding_bag.read(node):
            tables.setdefault(each.table, {}).update(dict.fromkeys([each.name, *naming.aliases(each.table)]))
    for table, names in tables.items():
        name, tensor = next(iter(names)), tensor_of(table)
        wanted = naming.choose({**asked.tables}, names, asked.default)
        if any(layer.weight is table for layer in layers):
            if wanted == AUTO:
                notes.append(f"{name} is tied to a layer, and shares that layer's weight")
            continue
        formats = _table_formats(tensor) if wanted == AUTO else [wanted]
        rows, dim = dims(tensor)
        shared = math.ceil(tensor.nbytes / (asked.ratio or RATIO))
        sizes = [shared if each == "by_use" else rows * row_bytes(each, dim) for each in formats]
        options = [Option(each, 0, _padded(size)) for each, size in zip(formats, sizes, strict=True)]
        yield Unit(name, "table", (name,), (str(table.name),), tuple(options))


def _table_formats(tensor: ir.TensorProtocol) -> list[TableFormat]:
    largest = ranges.peak(tensor)
    if ranges.why_not_finite(largest) or not tensor.size:
        return ["fp32"]
    return ["fp32", "int8"] if ranges.why_not_fp16(largest) else list(TABLE_FORMATS)
