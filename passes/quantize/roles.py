"""Finds, from the graph's structure, the layers whose errors cost more than their bytes save."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import onnx_ir as ir

from tensorsmith.decoder import LOGIT_ROWS
from tensorsmith.dialect import experts
from tensorsmith.dialect.weight_formats import WeightFormat
from tensorsmith.passes.quantize.layers import Layer


@dataclass(frozen=True)
class Role:
    narrowest: WeightFormat
    """What the layer is given at least, unless the recipe names it."""
    reason: str


ROUTER = Role("fp32", "choose experts, and a small error there swaps a whole expert")
TIED = Role("int8", "are tied to a table, so their errors enter the model twice")
HEAD = Role("int8", "write a decoder's logits, where no later layer averages their errors")


def find_roles(model: ir.Model, layers: Sequence[Layer]) -> dict[str, Role]:
    """By each layer's key."""
    roles: dict[str, Role] = {}
    if any(value.name == LOGIT_ROWS for value in model.graph.inputs):
        roles |= {each.key: HEAD for each in _last_layers(list(model.graph.outputs), layers)}
    roles |= {each.key: TIED for each in layers if each.tied}
    return roles | {each.key: ROUTER for each in find_routers(model.graph, layers)}


def find_routers(graph: ir.Graph, layers: Sequence[Layer]) -> list[Layer]:
    return _last_layers([experts.read(node).chosen for node in graph if experts.matches(node)], layers)


def _last_layers(values: list[ir.Value], layers: Sequence[Layer]) -> list[Layer]:
    """The products that `values` come from with no other layer between."""
    owners = {node: layer for layer in layers for node in layer.weight.consumers()}
    found, seen, waiting = [], set(values), list(values)
    while waiting:
        node = waiting.pop().producer()
        if node is None or node.op_type in ("Shape", "Size"):
            continue
        if (layer := owners.get(node)) is None:
            new = [value for value in node.inputs if value is not None and value not in seen]
            seen.update(new)
            waiting += new
        elif not layer.mixtures and node not in layer.lookups:
            found.append(layer)
    return found
