"""`split.pipeline`: cuts a graph into legs that run one after another, on stages of about equal cost."""

from __future__ import annotations

from collections import Counter
from itertools import pairwise

import onnx_ir as ir

from tensorsmith.decoder import DecoderRecord
from tensorsmith.dialect import embedding_bag, experts, linear, weight_rows
from tensorsmith.errors import RecipeError
from tensorsmith.graph.builder import MODULE, Builder
from tensorsmith.graph.checking import prune
from tensorsmith.graph.extraction import extract
from tensorsmith.passes.base import PassLog
from tensorsmith.passes.fuse.sizes import Sizes
from tensorsmith.passes.split.pipeline.balance import Plan, balance
from tensorsmith.passes.split.pipeline.costs import Costs
from tensorsmith.passes.split.pipeline.flow import COPIED_BYTES, Flow, is_updated_pool
from tensorsmith.passes.split.pipeline.places import find_places, group_by_tables
from tensorsmith.passes.split.sizes import stored_bytes
from tensorsmith.signature import Signature
from tensorsmith.split import Leg
from tensorsmith.units import format_bytes

__all__ = ["BOTH_ENDS", "cut"]

BOTH_ENDS = "tensorsmith.both_ends"
"""The key in the `metadata_props` of a weight that a ring's first and last legs share, under one name."""
KEY = ("passes", "split", "pipeline")


def cut(
    model: ir.Model, stages: int, *, signature: Signature, decoder: DecoderRecord | None, log: PassLog
) -> tuple[list[ir.Model], list[Leg], list[str]]:
    """The legs' graphs and records, and each stage's share in words. `model` stays as it is."""
    model = model.clone()
    prune(model)
    sizes = Sizes(model)
    # Asking declares each type and shape that can be worked out.
    for node in model.graph:
        for value in node.outputs:
            sizes.of(value)
    flow = Flow(model.graph)
    plan = _plan(flow, Costs(flow, signature, decoder), stages)
    spans = [range(*edges) for edges in pairwise((0, *plan.cuts, len(flow.nodes)))]
    graphs, legs = _write_legs(model, flow, spans, stages)

    shares = []
    for stage, cost in enumerate(plan.costs):
        held = ", and ".join(_describe(flow, span) for span in spans[stage::stages])
        shares.append(f"{held} (about {cost / (sum(plan.costs) or 1):.0%} of the work)")
    if plan.cuts:
        log.applied["pipeline stage"] += stages
    if len(legs) > stages:
        first, last = graphs[0].graph.initializers, graphs[-1].graph.initializers
        for name in first.keys() & last.keys():
            first[name].metadata_props[BOTH_ENDS] = last[name].metadata_props[BOTH_ENDS] = "true"
        log.notes.append(
            f"The first stage also runs {_describe(flow, spans[-1])}, so that a table which both ends of the model "
            "read is stored once."
        )
    if (copied := _copied_bytes(model, graphs, stages)) > COPIED_BYTES:
        log.notes.append(
            f"Stages that read the same weights each keep a copy: {format_bytes(copied)} in all."
        )
    return graphs, legs, shares


def _plan(flow: Flow, costs: Costs, stages: int) -> Plan:
    work = list(map(costs.of, flow.nodes))
    if stages == 1:
        return Plan((), (sum(work),))
    groups = group_by_tables(flow, find_places(flow, costs.sending))
    plans = [
        balance(work, {place: costs.sending(flow.crossing(place)) for place in places}, stages, ring=ring)
        for places, ring in groups
        if len(places) + (not ring) >= stages
    ]
    if not plans:
        most = max((len(places) + (not ring) for places, ring in groups), default=1)
        fix = f"Set pipeline to {most} or less" if most > 1 else "Remove pipeline"
        raise RecipeError(
            f"this model can have at most {most} pipeline stage{'s' * (most > 1)}, not {stages}: each needs a layer, "
            f"and an attention, a residual branch or the readers of one table are never cut apart. {fix}",
            key=KEY,
        )
    return min(plans, key=lambda plan: max(plan.costs))


def _write_legs(
    model: ir.Model, flow: Flow, spans: list[range], stages: int
) -> tuple[list[ir.Model], list[Leg]]:
    """A value has a new name at each cut, so that no leg has an output with an input's name."""
    names = Builder(model.graph)
    graphs, legs = [], []
    takes: dict[ir.Value, str] = {}
    for number, span in enumerate(spans):
        if number == len(spans) - 1:
            gives = {value: str(value.name) for value in flow.outputs}
        else:
            gives = {value: names.fresh(f"{value.name}.sent") for value in flow.crossing(span.stop)}
        pool = [each for each in model.graph.outputs if is_updated_pool(each) and flow.made[each] in span]
        leg = extract(model, list(takes), [*gives, *pool])
        graph = leg.graph
        for value, name in zip(graph.inputs, takes.values(), strict=False):
            value.name = name
        for position, (source, name) in enumerate(gives.items()):
            if source in takes:
                passed = ir.Value(type=source.type, shape=source.shape, name=name)
                operands = [graph.outputs[position]]
                graph.append(ir.node("Identity", operands, outputs=[passed], name=names.fresh("PassAlong")))
                graph.outputs[position] = passed
            graph.outputs[position].name = name
        graphs.append(leg)
        legs.append(Leg(number % stages, list(takes.values()), list(gives.values())))
        takes = gives
    return graphs, legs


def _copied_bytes(model: ir.Model, graphs: list[ir.Model], stages: int) -> int:
    held = {(name, number % stages) for number, leg in enumerate(graphs) for name in leg.graph.initializers}
    holders = Counter(name for name, _ in held)
    return sum(
        (count - 1) * stored_bytes([model.graph.initializers[name]]) for name, count in holders.items()
    )


def _describe(flow: Flow, span: range) -> str:
    layers = [name for index in flow.layers if index in span for name in _names(flow, flow.nodes[index])]
    return " to ".join(dict.fromkeys(layers[:1] + layers[-1:])) or "the whole model"


def _names(flow: Flow, node: ir.Node) -> list[str]:
    if linear.matches(node):
        return [part.module for part in linear.read(node).parts]
    if embedding_bag.matches(node):
        return [lookup.name for lookup in embedding_bag.read(node)]
    if experts.matches(node):
        return [experts.read(node).module]
    if node.op_type == weight_rows.OP_TYPE:
        return [weight_rows.read(node).lookup.name]
    weight = next((value.name for value in flow.weights(node)), node.op_type)
    return [node.metadata_props.get(MODULE) or str(weight)]
