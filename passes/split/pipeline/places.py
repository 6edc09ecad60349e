"""Finds the places at which a graph may be cut: between layers, and outside every attention and residual branch."""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Callable, Iterator
from itertools import pairwise

import onnx_ir as ir

from tensorsmith.dialect import causal_attention, grouped_lora, linear, paged_attention
from tensorsmith.graph.extraction import reads
from tensorsmith.passes.fuse.matching import is_op
from tensorsmith.passes.split.pipeline.flow import Flow
from tensorsmith.passes.split.sizes import stored_bytes

COPIED_SHARE = 0.01
"""A table below this share of the weights may be stored by two stages."""


def find_places(flow: Flow, sending: Callable[[list[ir.Value]], float]) -> list[int]:
    """Between each two layers, the last of the places where least crosses, if any is allowed."""
    closed = {place for block in (*_residual_branches(flow), *_attentions(flow)) for place in block}
    places = []
    for before, after in pairwise(flow.layers):
        crossing = {place: flow.crossing(place) for place in range(after, before, -1) if place not in closed}
        if allowed := [place for place, values in crossing.items() if all(map(_can_cross, values))]:
            places.append(min(allowed, key=lambda place: sending(crossing[place])))
    return places


def group_by_tables(flow: Flow, places: list[int]) -> list[tuple[list[int], bool]]:
    """The sets of places that can be used together while each table is stored once, and whether a set is a ring.

    Where a table has readers before and after a set, as a tied head's has, the last leg returns to the first stage.
    """
    least = COPIED_SHARE * stored_bytes(flow.graph.initializers.values())
    readers: dict[ir.Value, list[int]] = {
        table: [] for node in flow.nodes for table in flow.tables(node) if stored_bytes([table]) >= least
    }
    for index, node in enumerate(flow.nodes):
        for table in readers.keys() & flow.weights(node):
            readers[table].append(index)
    groups: dict[tuple[int, ...], list[int]] = {}
    for place in places:
        # Before all of a table's readers is as good as after them all.
        gaps = tuple(bisect_left(indices, place) % len(indices) for indices in readers.values())
        groups.setdefault(gaps, []).append(place)
    return [(group, any(gaps)) for gaps, group in groups.items()]


def _can_cross(value: ir.Value) -> bool:
    node = value.producer()
    if node is not None and grouped_lora.matches(node):
        return False
    if not isinstance(value.type, ir.TensorType) or value.shape is None:
        return False
    dtype = value.type.dtype.numpy()
    return dtype.isbuiltin == 1 and dtype.kind in "biuf"


def _residual_branches(flow: Flow) -> list[range]:
    """From where a stream forks to where the branches are added up again, unless that skips a run of such blocks."""
    values = [value for value in flow.graph.inputs if value not in flow.constants]
    lineage = {value: 1 << number for number, value in enumerate(values)}
    """A bit for the value itself and for each that it depends on, by their places in `values`."""
    blocks, layers = [], set(flow.layers)
    for node in flow.graph:
        inherited = 0
        for value in reads(node):
            inherited |= lineage.get(value, 0)
        for value in node.outputs if inherited else ():
            lineage[value] = inherited | 1 << len(values)
            values.append(value)
        if linear.matches(node):
            addends = [linear.read(node).x, linear.read(node).residual]
        else:
            addends = list(node.inputs) if is_op(node, "Add") else [None, None]
        first, second = (0 if value is None else lineage.get(value, 0) for value in addends)
        if not first & second or (end := flow.made.get(node.outputs[0])) is None:
            continue
        fork = values[number := (first & second).bit_length() - 1]
        between = range(flow.made.get(fork, -1) + 1, end + 1)
        inside = [n for n in between if lineage.get(flow.nodes[n].outputs[0], 0) >> number & 1]
        if layers.intersection(inside) and _width(fork) == _width(node.outputs[0]):
            blocks.append(range(inside[0] + 1, end + 1))

    def skips_blocks(outer: range) -> bool:
        inner = [each for each in blocks if outer.start <= each.start and each.stop < outer.stop]
        return bool(inner) and min(each.stop for each in inner) < max(each.start for each in inner)

    return [block for block in blocks if not skips_blocks(block)]


def _width(value: ir.Value) -> object:
    return value.dtype, value.shape[-1] if value.shape else None


def _attentions(flow: Flow) -> Iterator[range]:
    """From an attention's first projection to the layer that takes its result."""
    layers = {flow.nodes[index]: index for index in flow.layers}

    def nearest(start: ir.Node, neighbours: Callable[[ir.Node], list[ir.Node]]) -> list[int]:
        seen, waiting = {start}, [start]
        while waiting:
            new = {node for node in neighbours(waiting.pop()) if node.outputs[0] in flow.made} - seen
            seen |= new
            waiting += new - layers.keys()
        return [layers[node] for node in seen if linear.matches(node) and node in layers]

    for index, node in enumerate(flow.nodes):
        if causal_attention.matches(node) or paged_attention.matches(node) or is_op(node, "Attention"):
            projections = nearest(node, _operands)
            takers = nearest(node, lambda each: list(each.successors()))
            yield range(min(projections, default=index) + 1, min(takers, default=index) + 1)


def _operands(node: ir.Node) -> list[ir.Node]:
    """Not masks, biases and shapes, which may come from much earlier."""
    floats = [value for value in node.inputs[:3] if value is not None and value.dtype == ir.DataType.FLOAT]
    return [each for value in floats if (each := value.producer()) is not None]
