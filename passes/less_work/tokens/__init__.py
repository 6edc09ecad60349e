"""Runs a model's layers on just the tokens that its outputs depend on, packed one after another."""

from __future__ import annotations

import onnx_ir as ir

from tensorsmith.dialect import DOMAIN, VERSION, linear, packed_attention
from tensorsmith.graph.builder import operand
from tensorsmith.graph.checking import prune
from tensorsmith.passes.base import Pass, PassLog
from tensorsmith.passes.fuse import ROUNDS, find_rounding
from tensorsmith.passes.fuse.chunks import simplify
from tensorsmith.passes.fuse.editor import NearMiss, place
from tensorsmith.passes.fuse.matching import is_op
from tensorsmith.passes.fuse.sizes import Sizes
from tensorsmith.passes.less_work.tokens import projections
from tensorsmith.passes.less_work.tokens.demand import Demand, Level, Region
from tensorsmith.passes.less_work.tokens.packing import Packer, connect
from tensorsmith.passes.less_work.tokens.readers import Masking

PADDING, UNREAD = "skip_padding", "skip_unread"
NAMES = {Level.KEPT: PADDING, Level.PICKED: UNREAD}
ACTIONS = {PADDING: "layer without padding", UNREAD: "layer on the rows that are read"}


class SkipTokens(Pass):
    """`skip_padding` and `skip_unread`, which share one analysis and one rewrite. Each has an entry in `logs`.

    A region whose linear layers have fewer than `fewest_weights` is left as it is.
    """

    name = "skip_tokens"

    def __init__(self, *, padding: bool = True, unread: bool = True, fewest_weights: int = 0) -> None:
        super().__init__()
        self.padding, self.unread, self.fewest_weights = padding, unread, fewest_weights
        self.logs: dict[str, PassLog] = {}

    def rewrite(self, model: ir.Model) -> None:
        self.logs = {
            name: PassLog(name) for name, on in ((PADDING, self.padding), (UNREAD, self.unread)) if on
        }
        if rounding := find_rounding(model):
            for name, log in self.logs.items():
                log.decline(ACTIONS[name], place(rounding), ROUNDS)
            return
        simplify(model)
        graph, sizes = model.graph, Sizes(model)
        for value in (value for node in graph for value in node.outputs):
            sizes.contents(value)
        demand = Demand(graph, sizes, padding=self.padding, unread=self.unread)
        self._explain(graph, demand)
        packers = [packer for region in demand.regions() if (packer := self._accept(graph, sizes, region))]
        if not packers:
            return
        # One region may read another's results, so none is replaced until all are written.
        connect([result for packer in packers for result in packer.write()])
        for node in tuple(filter(packed_attention.matches, graph)):
            projections.read_in_place(node)
        graph.sort()
        prune(model)
        for node in tuple(filter(packed_attention.matches, graph)):
            if projections.project_fewer_queries(node):
                self.logs[UNREAD].applied["queries for the rows that are read"] += 1
        graph.sort()
        model.opset_imports[DOMAIN] = VERSION
        for log in self.logs.values():
            self.log.applied += log.applied

    def _accept(self, graph: ir.Graph, sizes: Sizes, region: Region) -> Packer | None:
        masked = region.masks() or any(isinstance(reader, Masking) for reader in region.exits)
        layers = {node: NAMES[plan.level] for node, plan in region.plans.items() if linear.matches(node)}
        if not layers or not (masked or self.unread):
            return None
        try:
            weights = sum(layer.in_features * layer.columns for layer in map(linear.read, layers))
            if weights < self.fewest_weights:
                raise NearMiss(
                    f"its {weights:,} weights are too few to repay the packing. Name the pass in the recipe to "
                    "apply it anyway"
                )
            packer = Packer(graph, sizes, region)
        except NearMiss as miss:
            for name in dict.fromkeys(layers.values()):
                self.logs[name].decline(ACTIONS[name], place(next(iter(layers))), str(miss))
            return None
        for name in layers.values():
            self.logs[name].applied[ACTIONS[name]] += 1
        return packer

    def _explain(self, graph: ir.Graph, demand: Demand) -> None:
        """Gives each reason once, at the last attention that it holds for."""
        attention = [node for node in graph if is_op(node, "Attention")]
        wanted = {PADDING: [node for node in attention if operand(node, 3)], UNREAD: attention[-1:]}
        for name, log in self.logs.items():
            missed = {demand.reasons[node]: node for node in wanted[name] if node not in demand.plans}
            for reason, node in missed.items():
                log.decline(ACTIONS[name], place(node), reason)
