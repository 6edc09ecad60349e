"""Works back from the outputs to find, for each node, which tokens of its result anything reads."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import IntEnum

import onnx_ir as ir

from tensorsmith.graph.builder import required
from tensorsmith.passes.fuse.editor import NearMiss, place
from tensorsmith.passes.fuse.matching import is_op, reduced_axes
from tensorsmith.passes.fuse.sizes import Sizes
from tensorsmith.passes.less_work.tokens.attention import Attending, read_attention
from tensorsmith.passes.less_work.tokens.layouts import Layout, tokens_in
from tensorsmith.passes.less_work.tokens.readers import Pick, Reader, Readers
from tensorsmith.passes.less_work.tokens.rules import REDUCTIONS, Rule, is_known, rule_for


class Level(IntEnum):
    """Each set of tokens holds the ones before it."""

    PICKED = 0
    """Those that a `Pick` reads."""
    KEPT = 1
    """Also those that a mask lets through."""
    ALL = 2


@dataclass(frozen=True)
class Need:
    layout: Layout
    level: Level


@dataclass(frozen=True)
class Plan:
    """How a node runs on packed tokens."""

    level: Level
    results: Mapping[ir.Value, Layout]
    operands: Mapping[int, Need]
    how: Rule | Attending


@dataclass
class Region:
    """Nodes that pass packed values to each other, in the graph's order, and the readers of their results."""

    plans: dict[ir.Node, Plan] = field(default_factory=dict)
    exits: dict[Reader, Level] = field(default_factory=dict)

    def masks(self) -> dict[ir.Value, int]:
        """Those of attention that may hide keys, each with its rank."""
        return {
            plan.how.mask: plan.how.mask_rank
            for plan in self.plans.values()
            if isinstance(plan.how, Attending) and plan.how.mask and plan.operands[1].level == Level.KEPT
        }


class Demand:
    def __init__(self, graph: ir.Graph, sizes: Sizes, *, padding: bool, unread: bool) -> None:
        self._graph, self._sizes, self._padding, self._unread = graph, sizes, padding, unread
        self._readers = Readers(graph, sizes)
        self._needs: dict[tuple[ir.Node, int], Need] = {}
        self._exits: list[Reader] = []
        self.plans: dict[ir.Node, Plan] = {}
        self.reasons: dict[ir.Node, str] = {}
        """Why a node needs all of its tokens."""
        for node in reversed(graph):
            try:
                self.plans[node] = plan = self._plan(node)
                self._needs |= {(node, index): need for index, need in plan.operands.items()}
            except NearMiss as miss:
                self.reasons[node] = str(miss)
                self._try_as_reader(node)

    def regions(self) -> list[Region]:
        leaders: dict[ir.Node, ir.Node] = {}

        def leader(node: ir.Node) -> ir.Node:
            while node in leaders:
                node = leaders[node]
            return node

        for node, plan in self.plans.items():
            for maker in (required(node, index).producer() for index in plan.operands):
                if maker in self.plans and maker is not None and leader(maker) is not leader(node):
                    leaders[leader(maker)] = leader(node)
        regions: dict[ir.Node, Region] = {}
        for node in filter(self.plans.__contains__, self._graph):
            regions.setdefault(leader(node), Region()).plans[node] = self.plans[node]
        for reader in self._exits:
            if (maker := required(reader.node, reader.index).producer()) in self.plans and maker is not None:
                regions[leader(maker)].exits[reader] = self._needs[reader.node, reader.index].level
        return list(regions.values())

    def _try_as_reader(self, node: ir.Node) -> None:
        if reader := self._readers.pick(node) or (self._readers.masking(node) if self._padding else None):
            level = Level.PICKED if isinstance(reader, Pick) and self._unread else Level.KEPT
            self._needs[node, reader.index] = Need(reader.layout, level)
            self._exits.append(reader)

    def _plan(self, node: ir.Node) -> Plan:
        own = f"{node.op_type} in {place(node)}"
        if (not is_known(node) and not is_op(node, "Attention")) or self._pools(node):
            raise NearMiss(f"{own} reads every position")
        needs = {value: need for value in node.outputs if (need := self._need(value, own))}
        if not needs:
            raise NearMiss(f"nothing reads {own}")
        level = max(need.level for need in needs.values())
        results = {value: need.layout for value, need in needs.items()}
        if is_op(node, "Attention"):
            try:
                attending = read_attention(self._sizes, node, next(iter(results.values())))
            except NearMiss as miss:
                raise NearMiss(f"{own} {miss}") from None
            keys = Level.KEPT if attending.mask is not None and self._padding else Level.ALL
            operands = dict(enumerate(map(Need, attending.operands, (level, keys, keys))))
            self.reasons[node] = f"{own} has no mask"
            return Plan(level, results, operands, attending)
        first, *others = (rule_for(self._sizes, node, value, layout) for value, layout in results.items())
        if first is None or any(each is None or each.operands != first.operands for each in others):
            raise NearMiss(f"{own} is not known to treat each position by itself")
        return Plan(
            level, results, {index: Need(each, level) for index, each in first.operands.items()}, first
        )

    def _pools(self, node: ir.Node) -> bool:
        rank = self._sizes.rank(required(node, 0)) if is_op(node, *REDUCTIONS) else None
        return rank is not None and reduced_axes(node, rank) != [rank - 1]

    def _need(self, value: ir.Value, own: str) -> Need | None:
        """None if nothing reads it. Raises `NearMiss` if all of its tokens are read."""
        if value.is_graph_output():
            raise NearMiss(f"the output {value.name!r} shows every position")
        needs = []
        for reader, index in value.uses():
            need = self._needs.get((reader, index))
            if need is None or need.level == Level.ALL:
                known = self.reasons.get(reader) if need or reader not in self.plans else None
                raise NearMiss(known or f"{reader.op_type} in {place(reader)} reads every position")
            needs.append(need)
        if not needs:
            return None
        layouts = {need.layout for need in needs}
        if value.dtype != ir.DataType.FLOAT or len(layouts) > 1 or len(tokens_in(*needs[0].layout)) < 2:
            raise NearMiss(f"the result of {own} is not float32 with one row for each token")
        return Need(needs[0].layout, max(need.level for need in needs))
