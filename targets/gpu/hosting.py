"""Cuts the lookups in tiered tables out of a graph. The host runs them, and the GPU is fed their results."""

from __future__ import annotations

from dataclasses import dataclass, replace
from itertools import groupby

import onnx_ir as ir

from tensorsmith.dialect import DOMAIN, collectives, embedding_bag
from tensorsmith.dialect.embedding_bag import Lookup
from tensorsmith.dialect.table_layout import layout_of
from tensorsmith.errors import RecipeError
from tensorsmith.graph.builder import MODULE, Builder, replace_node
from tensorsmith.graph.checking import infer_shapes, prune
from tensorsmith.graph.extraction import behind, extract
from tensorsmith.targets.gpu.id_graph import COSTLY

KEY = ("passes", "place_tables", "memory")
FIX = "Remove `memory`, so that the GPU holds the tables, or use the cpu target"


@dataclass(frozen=True)
class Parts:
    host: ir.Model
    device: ir.Model
    """It has an input for each of the host's outputs, by the same name."""
    host_only: list[str]
    """The model's inputs that the device does not take."""


def is_tiered(lookup: Lookup) -> bool:
    return (layout := layout_of(lookup.table)) is not None and layout.tiered


def cut(model: ir.Model, suffix: str = "") -> Parts | None:
    """None if no table is tiered. `model` stays as it is, and `suffix` ends the name of each value that is fed."""
    if not any(map(_has_tiered, model.graph)):
        return None
    model = model.clone()
    infer_shapes(model)
    graph, build = model.graph, Builder(model.graph)
    for node in tuple(filter(_has_tiered, graph)):
        _take_apart(build, node)
    prune(model)
    nodes = list(filter(_has_tiered, graph))
    for node in nodes:
        _refuse_device_work(embedding_bag.read(node))
    pooled = [value for node in nodes for value in node.outputs]
    # What only another lookup on the host reads does not travel.
    wanted = behind(list(graph.outputs), pooled)
    fed, names = [value for value in pooled if value in wanted], set[str]()
    for node in nodes:
        for value, group in zip(node.outputs, embedding_bag.by_output(embedding_bag.read(node)), strict=True):
            name = f"pooled.{group[0].name}{suffix}"
            value.name = build.fresh(name) if name in names else name
            names.add(name)
    host = extract(model, [], fed)
    for value in fed:
        graph.inputs.append(given := ir.Value(name=value.name, type=value.type, shape=value.shape))
        value.replace_all_uses_with(given)
    prune(model)
    read = {value.name for value in host.graph.inputs}
    idle = [
        each for each in graph.inputs if each.name in read and not (each.uses() or each.is_graph_output())
    ]
    for value in idle:
        graph.inputs.remove(value)
    return Parts(host, model, [str(value.name) for value in idle])


def _has_tiered(node: ir.Node) -> bool:
    return embedding_bag.matches(node) and any(map(is_tiered, embedding_bag.read(node)))


def _take_apart(build: Builder, node: ir.Node) -> None:
    """Into a node for the host and one for the device. The host's results are never the graph's own outputs."""
    build.anchor = node
    outputs = [
        [(tiered, list(run)) for tiered, run in groupby(lookups, is_tiered)]
        for lookups in embedding_bag.by_output(embedding_bag.read(node))
    ]
    results = {}
    for side in (True, False):
        lookups = [
            replace(lookup, beside_previous=position > 0)
            for runs in outputs
            for tiered, run in runs
            for position, lookup in enumerate(run)
            if tiered == side
        ]
        results[side] = iter(embedding_bag.write(build, lookups) if lookups else ())
    joined = []
    for runs, old in zip(outputs, node.outputs, strict=True):
        parts = [next(results[tiered]) for tiered, _ in runs]
        if old.shape is not None:
            # The export may know more of the leading sizes than the ids tell.
            for part, (_, run) in zip(parts, runs, strict=True):
                part.shape = ir.Shape([*old.shape.dims[:-1], sum(lookup.dim for lookup in run)])
        joined.append(build.Concat(*parts, axis=-1) if len(parts) > 1 else build.Identity(parts[0]))
    replace_node(node, joined)


def _refuse_device_work(lookups: list[Lookup]) -> None:
    for lookup in lookups:
        for what, value in (("ids", lookup.ids), ("offsets", lookup.offsets), ("weights", lookup.weights)):
            nodes = (each.producer() for each in behind([value] if value else []))
            if culprits := sorted(_describe(node) for node in nodes if node and _is_device_work(node)):
                raise RecipeError(
                    f"table {lookup.name!r} does not fit in `memory`, so it stays on the host, which looks it up "
                    f"before the GPU starts. But its {what} come from {culprits[0]}, which runs on the GPU. {FIX}",
                    key=KEY,
                )


def _is_device_work(node: ir.Node) -> bool:
    return (node.domain == DOMAIN and not embedding_bag.matches(node)) or node.op_type in COSTLY


def _describe(node: ir.Node) -> str:
    if collectives.matches(node):
        return "a collective of the split"
    module = node.metadata_props.get(MODULE)
    return f"a {node.op_type}" + (f" in {module!r}" if module else "")
