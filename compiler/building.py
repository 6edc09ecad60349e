"""Hands the last graph, or each of its shards, to every target that the recipe names."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path

import onnx_ir as ir

from tensorsmith.adapters import AdapterRecord
from tensorsmith.artifact.manifest import HostRecord, TargetRecord
from tensorsmith.compiler.cache import cache_folder
from tensorsmith.compiler.placing import bytes_to_write
from tensorsmith.compiler.recipe import Recipe
from tensorsmith.decoder import DecoderRecord
from tensorsmith.errors import RecipeError
from tensorsmith.gpu import GPU_TARGETS, GpuRecord
from tensorsmith.passes.split import Split
from tensorsmith.progress import Advance, Progress
from tensorsmith.runtime.ranks.mpiexec import check_available
from tensorsmith.signature import Signature
from tensorsmith.targets import BUILDERS, GPU_BUILDERS, GpuBuilder, segments, shards
from tensorsmith.targets.collectives import to_nccl
from tensorsmith.targets.gpu import hosting
from tensorsmith.targets.gpu.id_graph import write_id_graph
from tensorsmith.targets.gpu.layers.precisions import check_formats
from tensorsmith.targets.gpu.order import Order
from tensorsmith.targets.tensorrt.builders import choose_builders
from tensorsmith.targets.tensorrt.profiles import name_axes

Build = Callable[[ir.Model, Path, Advance], TargetRecord]


def check_tools(recipe: Recipe) -> None:
    """Refuses what this machine cannot build or validate, before the export takes its minutes."""
    if recipe.passes.split:
        check_available()
    if target := recipe.targets.get("tensorrt"):
        builders = choose_builders(None if target.gpus is None else tuple(target.gpus))
        if asked := recipe.passes.quantize:
            formats = {asked.weights, asked.activations, *asked.layers.values()}
            check_formats(formats, [builder.gpu for builder in builders])


def gpu_orders(
    recipe: Recipe, signature: Signature, decoder: DecoderRecord | None, adapters: AdapterRecord | None
) -> dict[str, Order]:
    return {
        name: Order(
            signature,
            section.compute or "fp16",
            decoder,
            adapters,
            None if section.gpus is None else tuple(section.gpus),
            section.workspace,
            cache_folder() / "timings",
        )
        for name, section in recipe.targets.items()
        if name in GPU_TARGETS
    }


def build_targets(
    recipe: Recipe,
    models: Mapping[str, ir.Model],
    split: Split | None,
    orders: Mapping[str, Order],
    artifact: Path,
    progress: Progress,
) -> dict[str, TargetRecord]:
    targets: dict[str, TargetRecord] = {}
    for name in recipe.targets:
        model = models[name]
        total = sum(map(bytes_to_write, split.shards if split else [model]))
        with progress.stage(f"Build {name}", total) as advance:
            if split:
                targets[name] = build_split(name, model, split, orders.get(name), artifact / name, advance)
            else:
                targets[name] = builder_for(name, orders.get(name))(model, artifact / name, advance)
    return targets


def builder_for(name: str, order: Order | None) -> Build:
    return partial(_build_hosted, GPU_BUILDERS[name], order) if order else BUILDERS[name]


def _build_hosted(
    build: GpuBuilder, order: Order, model: ir.Model, folder: Path, advance: Advance
) -> TargetRecord:
    """Tiered tables stay on the host, in a `cpu` graph in a folder below the GPU's."""
    # Validation joins the shards, whose inputs of one name are then one.
    parts = hosting.cut(model, "" if order.split_axes is None else f".{folder.name}")
    if parts is None:
        return build(model, folder, advance, order)
    record = build(parts.device, folder, advance, replace(order, host=parts.host))
    lookups = BUILDERS["cpu"](parts.host, folder / "host", advance).under(folder.name)
    return replace(record, host=HostRecord(lookups, parts.host_only))


def check_hosting(recipe: Recipe, *, decodes: bool) -> None:
    placing = recipe.passes.place_tables
    if decodes and placing and placing.memory and set(recipe.targets) & set(GPU_TARGETS):
        raise RecipeError(
            "with `memory`, a GPU target looks its tables up on the host, and a decoder's steps cannot be fed from "
            f"there. {hosting.FIX}",
            key=hosting.KEY,
        )


def build_split(
    name: str, model: ir.Model, split: Split, order: Order | None, folder: Path, advance: Advance
) -> TargetRecord:
    """`cpu` and `tensorrt` have collectives of their own, and the others are cut at each."""
    group = split.record.group

    def on_gpu(model: ir.Model, folder: Path, advance: Advance, order: Order) -> TargetRecord:
        build_one = partial(GPU_BUILDERS[name], order=order)
        if name == "tensorrt":
            return build_one(to_nccl(model, group, chained=True), folder, advance)
        return segments.build(model, folder, advance, group=group, build_one=build_one)

    build: Build
    if order:
        build = partial(_build_hosted, on_gpu, replace(order, split_axes=name_axes(model, order)))
    elif name == "cpu":
        build = BUILDERS[name]
    else:
        build = partial(segments.build, group=group, build_one=BUILDERS[name])
    record = shards.build(split.shards, split.record, folder, advance, build)
    if order is None:
        return record
    return replace(record, gpu=write_id_graph(model, order, folder, GpuRecord(order.compute)))
