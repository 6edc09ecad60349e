"""Puts a router's graph into a model that takes adapters, so that it chooses them for each row."""

from __future__ import annotations

from dataclasses import replace

import onnx_ir as ir

from tensorsmith.adapters import CHOSEN, HEADS, SLOTS
from tensorsmith.dialect import DOMAIN, VERSION, embedding_bag, grouped_lora, route
from tensorsmith.errors import RecipeError
from tensorsmith.graph.builder import Builder, replace_node
from tensorsmith.passes.base import Pass
from tensorsmith.passes.fuse import Fuse
from tensorsmith.passes.recognise import Recognise
from tensorsmith.passes.route.grafting import defined_values, graft
from tensorsmith.passes.route.nan import keep_nan

__all__ = ["Route"]

PREFIX = "router."


class Route(Pass):
    """It follows `adapt`, so the router's own layers stay float32 and take no adapter.

    `router` is as exported: its inputs are some of the model's, and its one output is `[rows, heads]`.
    """

    name = "route"

    def __init__(
        self, router: ir.Model, heads: int, *, temperature: float, top_k: int, fallback: int
    ) -> None:
        super().__init__()
        self.policy = route.Policy(heads, temperature, top_k, fallback)
        self.router = Fuse(from_onnx=False)(Recognise(from_onnx=False)(router).model).model
        keep_nan(self.router.graph)
        _name_tables(self.router.graph)

    def rewrite(self, model: ir.Model) -> None:
        graph = model.graph
        build = Builder(graph, graph[0])
        _free_names(build)
        model.opset_imports[DOMAIN] = VERSION
        [logits] = graft(self.router.clone().graph, graph, PREFIX)
        if logits.dtype != ir.DataType.FLOAT:
            logits = build.Cast(logits, to=ir.DataType.FLOAT)

        asked = next(value for value in graph.inputs if value.name == SLOTS)
        heads = ir.val(HEADS, ir.DataType.INT64, [self.policy.heads])
        graph.inputs.append(heads)
        slots, shares, chosen = route.write(build, logits, asked, heads, self.policy)
        chosen.name = CHOSEN
        graph.outputs.append(chosen)
        grouped_lora.choose(graph, slots, shares if self.policy.top_k > 1 else None)
        self.log.applied["layer that follows the router"] += sum(map(grouped_lora.matches, graph))


def _name_tables(router: ir.Graph) -> None:
    """The access log and the counters go by a table's name, and the model may have a table of the same."""
    for node in tuple(filter(embedding_bag.matches, router)):
        lookups = [replace(each, name=PREFIX + each.name) for each in embedding_bag.read(node)]
        replace_node(node, embedding_bag.write(Builder.before(node), lookups))


def _free_names(build: Builder) -> None:
    for value in defined_values(build.graph):
        if value.name in (HEADS, CHOSEN):
            if value in build.graph.inputs or value in build.graph.outputs:
                raise RecipeError(
                    f"the model has an input or output named {value.name!r}, and a router adds one of that name. "
                    "Rename the model's",
                    key=("adapters", "router"),
                )
            value.name = build.fresh(value.name)
