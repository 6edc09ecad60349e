"""Cuts a shard at its collectives, for a runtime that has none, and builds each segment as a model of its own."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

import onnx_ir as ir

from tensorsmith.artifact.manifest import TargetRecord
from tensorsmith.dialect import nccl
from tensorsmith.graph.builder import RANDOM, required
from tensorsmith.graph.checking import infer_shapes
from tensorsmith.graph.element_types import element_type, infer_types
from tensorsmith.graph.extraction import behind, extract, reads
from tensorsmith.progress import Advance
from tensorsmith.split import Meeting
from tensorsmith.targets.collectives import to_nccl

VIEWS = ("Unsqueeze", "Squeeze", "Reshape", "Flatten", "Identity")
"""Each segment repeats these on an input, since a lowering knows an input's meaning by its name."""


def build(
    shard: ir.Model,
    folder: Path,
    advance: Advance,
    *,
    group: int,
    build_one: Callable[[ir.Model, Path, Advance], TargetRecord],
) -> TargetRecord:
    """The first segment goes into `folder`, and the others beside it until `store_once` moves them in."""
    if group == 1:
        return build_one(shard, folder, advance)
    graphs, meetings = cut(to_nccl(shard, group, chained=False))
    records = [
        build_one(graph, folder.with_name(f"{folder.name}.{number}") if number else folder, advance)
        for number, graph in enumerate(graphs)
    ]
    needs = {domain: version for record in records for domain, version in record.needs.items()}
    return replace(records[0], needs=needs, gpu=None, segments=records, meetings=meetings)


def cut(model: ir.Model) -> tuple[list[ir.Model], list[Meeting]]:
    """A node runs in the first segment that needs it. Between collectives with nothing to compute, there is none."""
    infer_shapes(model)
    infer_types(model)
    graph, repeated = model.graph, _repeated(model.graph)
    at_hand: dict[ir.Value, None] = {}
    spans: list[tuple[list[ir.Value], list[ir.Value]]] = []
    leaving, meetings = set(graph.outputs), []

    def compute(wanted: list[ir.Value]) -> None:
        leaving.update(wanted)
        if missing := [value for value in wanted if value not in at_hand and not value.is_graph_input()]:
            needed = behind(missing, list(at_hand))
            given = [value for value in at_hand if value in needed]
            nodes = {value.producer() for value in needed.difference(given)} - repeated
            made = [value for node in graph if node in nodes for value in node.outputs]
            spans.append((given, list(dict.fromkeys([*missing, *made]))))
            leaving.update(given)
            at_hand.update(dict.fromkeys(spans[-1][1]))

    for node in filter(nccl.matches, graph):
        x, result = required(node, 0), node.outputs[0]
        compute([x])
        meetings.append(Meeting(len(spans), nccl.kind_of(node), str(x.name), str(result.name)))
        at_hand[result] = None
    compute(list(graph.outputs))
    graphs = [extract(model, given, [each for each in made if each in leaving]) for given, made in spans]
    return graphs, meetings


def _repeated(graph: ir.Graph) -> set[ir.Node]:
    """Nodes whose results never cross: a builder must see a constant, and an input needs a type and a rank."""
    constants, views = set(graph.initializers.values()), set(graph.inputs)
    found = set()
    for node in (node for node in graph if not nccl.matches(node)):
        varying = set(reads(node)) - constants
        if not varying and not node.op_type.startswith(RANDOM):
            constants.update(node.outputs)
        elif node.op_type in VIEWS and varying <= views:
            views.update(node.outputs)
        elif all(element_type(each) and each.shape is not None for each in node.outputs if each.uses()):
            continue
        found.add(node)
    return found
