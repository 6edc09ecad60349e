"""Rewrites one region so that it runs on packed tokens."""

from __future__ import annotations

from collections.abc import Iterable
from functools import reduce

import onnx_ir as ir

from tensorsmith.graph.builder import Builder, replace, required
from tensorsmith.graph.extraction import reads
from tensorsmith.passes.fuse.editor import NearMiss
from tensorsmith.passes.fuse.sizes import Sizes
from tensorsmith.passes.fuse.symbols import Size
from tensorsmith.passes.less_work.tokens.attention import Attending, visible_keys
from tensorsmith.passes.less_work.tokens.demand import Level, Need, Plan, Region
from tensorsmith.passes.less_work.tokens.layouts import grid_of, packed_dims
from tensorsmith.passes.less_work.tokens.places import Places


class Packer:
    """It raises `NearMiss` when it is made, before anything is changed. The graph must be sorted afterwards."""

    def __init__(self, graph: ir.Graph, sizes: Sizes, region: Region) -> None:
        self._region, self._sizes = region, sizes
        self._build = Builder(graph, next(iter(region.plans)))
        self._packed: dict[ir.Value, tuple[ir.Value, Level]] = {}
        later = {value for node in region.plans for value in node.outputs}
        for node in graph:
            if not later.isdisjoint(reads(node)):
                later.update(node.outputs)
        if not later.isdisjoint([*region.masks(), *(each for exit in region.exits for each in exit.guides)]):
            raise NearMiss("which positions are needed depends on what its layers compute")
        operands = [required(node, index) for node, plan in region.plans.items() for index in plan.operands]
        earlier = [value for value in (*graph.inputs, *operands, *region.masks()) if value not in later]
        layout = next(iter(next(iter(region.plans.values())).results.values()))
        self._grid = [self._find(size, earlier) for size in grid_of(layout)]

    def _find(self, size: Size, values: Iterable[ir.Value]) -> int | tuple[ir.Value, int]:
        if isinstance(size, int):
            return size
        for value in values:
            if size in (dims := self._sizes.of(value) or ()):
                return value, dims.index(size)
        raise NearMiss("the size of its batch is not known before its layers run")

    def write(self) -> list[tuple[ir.Value, ir.Value]]:
        """Gives each value that the rest of the graph reads, and what is to replace it."""
        build, places = self._build, self._number()
        for node, plan in self._region.plans.items():
            build.anchor = node
            self._write_node(node, plan, places)
        results = []
        for reader in self._region.exits:
            build.anchor = reader.node
            packed, level = self._packed[required(reader.node, reader.index)]
            results.append((reader.node.outputs[0], reader.write(build, places[level], packed)))
        return results

    def _number(self) -> dict[Level, Places]:
        build, region = self._build, self._region
        sizes = [
            build.ints(each)
            if isinstance(each, int)
            else build.Shape(each[0], start=each[1], end=each[1] + 1)
            for each in self._grid
        ]
        grid = build.Concat(*sizes, axis=0)
        needed = [(level, reader.needed(build, grid)) for reader, level in region.exits.items()]
        needed += [(Level.KEPT, visible_keys(build, *each)) for each in region.masks().items()]
        places = {Level.ALL: Places(build, grid, None)}
        for level in (Level.PICKED, Level.KEPT):
            if parts := [flags for own, flags in needed if own <= level]:
                places[level] = Places(build, grid, reduce(build.Or, parts))
        return places

    def _write_node(self, node: ir.Node, plan: Plan, places: dict[Level, Places]) -> None:
        build, own = self._build, places[plan.level]
        xs = {
            index: self._operand(required(node, index), need, places) for index, need in plan.operands.items()
        }
        if isinstance(plan.how, Attending):
            outputs = [plan.how.write(build, list(xs.values()), own, places[plan.operands[1].level])]
        else:
            inputs = [xs.get(index, value) for index, value in enumerate(node.inputs)]
            outputs = list(plan.how.write(build, own, inputs))
        for old, new in zip(node.outputs, outputs, strict=True):
            if old in plan.results:
                self._packed[old] = own.described(new, old.dtype, packed_dims(plan.results[old])), plan.level

    def _operand(self, value: ir.Value, need: Need, places: dict[Level, Places]) -> ir.Value:
        build, wanted = self._build, places[need.level]
        if value not in self._packed:
            return build.once((value, need), lambda: wanted.pack(value, need.layout))
        packed, level = self._packed[value]
        if level == need.level:
            return packed
        rows = build.once((level, need.level), lambda: build.Gather(places[level].rows, wanted.places))
        fewer = build.once((value, need), lambda: build.Gather(packed, rows))
        return wanted.described(fewer, value.dtype, packed_dims(need.layout))


def connect(results: Iterable[tuple[ir.Value, ir.Value]]) -> None:
    for old, new in results:
        new.type, new.shape = old.type, old.shape
        replace(old, new)
