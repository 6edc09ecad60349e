"""The rotary embedding of a decoder's queries and keys goes into its `CausalAttention`.

Models write it in many ways, so it is known by what it computes on a few tokens, and not by its operators.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np
import onnx_ir as ir

from tensorsmith.decoder import INPUT_IDS
from tensorsmith.dialect import causal_attention
from tensorsmith.dialect.causal_attention import Attention, Rotary
from tensorsmith.graph.builder import Builder, producer, required
from tensorsmith.passes.fuse.editor import Editor, NearMiss, at_each_node
from tensorsmith.passes.fuse.matching import is_op, stored
from tensorsmith.passes.fuse.probing import compute
from tensorsmith.passes.fuse.views import RESHAPES
from tensorsmith.signature import Array

LAYOUTS = (*RESHAPES, "Transpose")
ROTATING = (*LAYOUTS, "Slice", "Split", "Gather", "Concat", "Neg", "Mul", "Add", "Sub", "RotaryEmbedding")
TRIAL_POSITIONS = (5, 1, 7, 2, 3)


@dataclass(frozen=True)
class Match:
    """`before` is turned into `after` with two `tables`, and `layout` rearranges that for the attention."""

    before: ir.Value
    after: ir.Value
    tables: list[ir.Value]
    layout: list[ir.Node]


@dataclass(frozen=True)
class Rotation:
    kind: Rotary
    cos: ir.Value
    sin: ir.Value
    width: int
    """Of a token's row in the tables."""
    columns: range
    """Those that hold each angle once."""


def join(editor: Editor) -> None:
    if not any(map(causal_attention.matches, editor.graph)):
        return
    order = _from_ids(editor.graph)
    ids = next(value for value in editor.graph.inputs if value.name == INPUT_IDS)
    known: dict[ir.Value, Array] = {ids: np.zeros(len(TRIAL_POSITIONS), np.int64)}

    def fuse(editor: Editor, node: ir.Node) -> bool:
        if not causal_attention.matches(node):
            return False
        layer = causal_attention.read(node)
        if layer.key is None or layer.shape.rotary != "none":
            return False
        found = [match for value in (layer.query, layer.key) if (match := _match(editor, value, order))]
        if not found:
            return False
        known[layer.positions] = np.array(TRIAL_POSITIONS)
        _rewrite(editor, node, found, _check(editor, node, layer, found, known))
        return True

    at_each_node("rotary into attention", fuse)(editor)


def _from_ids(graph: ir.Graph) -> dict[ir.Value, int]:
    """The values that depend on which tokens are given, numbered in the graph's order."""
    order = {value: 0 for value in graph.inputs if value.name == INPUT_IDS}
    for node in graph:
        if not is_op(node, "Shape", "Size") and any(value in order for value in node.inputs):
            order |= dict.fromkeys(node.outputs, len(order))
    return order


def _match(editor: Editor, operand: ir.Value, order: dict[ir.Value, int]) -> Match | None:
    layout, after = [], operand
    while node := producer(after, *LAYOUTS):
        layout.append(node)
        after = required(node, 0)
    # Pairs are stacked on an axis of their own, so the turn may end with one of the reshapes.
    ends = [after, *(node.outputs[0] for node in reversed(layout))]
    frontier = {after}
    tables: list[ir.Value] = []
    while frontier and (node := producer(max(frontier, key=lambda v: order.get(v, 0)), *ROTATING)):
        frontier = frontier - set(node.outputs) | {v for v in filter(None, node.inputs) if v in order}
        if node.op_type in ("Mul", "RotaryEmbedding"):
            others = (v for v in filter(None, node.inputs) if v not in order and stored(v) is None)
            tables = list(dict.fromkeys([*tables, *others]))
        if len(frontier) == 1 and len(tables) == 2:
            (before,) = frontier
            for index, end in enumerate(ends):
                if editor.sizes.same(before, end):
                    return Match(before, end, tables, layout[: len(layout) - index])
    return None


def _check(
    editor: Editor, node: ir.Node, layer: Attention, found: list[Match], known: dict[ir.Value, Array]
) -> Rotation:
    if len(found) < 2 or set(found[0].tables) != set(found[1].tables):
        raise NearMiss("its queries and keys are not turned by the same two tables")
    tokens, opset = len(TRIAL_POSITIONS), editor.sizes.opset
    tables = {
        table: array for table in found[0].tables if (array := compute(table, known, opset)) is not None
    }
    trials = []
    for match, operand in zip(found, (layer.query, required(node, 1)), strict=True):
        for value in (match.after, *(each.outputs[0] for each in match.layout)):
            if len(value.uses()) > 1 or value.is_graph_output():
                raise NearMiss("its turned queries or keys have a second reader")
        dims = [size if isinstance(size, int) else tokens for size in editor.sizes.of(match.before) or ()]
        x = np.random.default_rng(0).standard_normal(dims, np.float32)
        plain, turned = (compute(operand, known | {start: x}, opset) for start in (match.after, match.before))
        if plain is None or turned is None or len(tables) < 2:
            raise NearMiss("what is done to its queries and keys cannot be worked out from their positions")
        trials.append([each.reshape(tokens, -1, layer.shape.head_size) for each in (plain, turned)])
    for rotation in _candidates(tables, layer.shape.head_size):
        if all(np.allclose(_turn(x, rotation, tables), y, rtol=0, atol=1e-6) for x, y in trials):
            return rotation
    raise NearMiss("its queries and keys are not turned by halves or by pairs of their first channels")


def _candidates(tables: dict[ir.Value, Array], head_size: int) -> Iterator[Rotation]:
    first, second = (table.size for table in tables.values())
    width, spare = divmod(first, len(TRIAL_POSITIONS))
    if spare or first != second:
        return
    kinds: tuple[Rotary, ...] = ("halves", "pairs")
    for kind, (cos, sin) in itertools.product(kinds, itertools.permutations(tables)):
        for columns in (range(width), range(width // 2), range(0, width, 2)):
            if 0 < 2 * len(columns) <= head_size:
                yield Rotation(kind, cos, sin, width, columns)


def _turn(x: Array, rotation: Rotation, tables: dict[ir.Value, Array]) -> Array:
    cos, sin = (
        tables[each].reshape(len(x), 1, -1)[..., rotation.columns] for each in (rotation.cos, rotation.sin)
    )
    angles = np.arange(len(rotation.columns))
    a, b = (angles, angles + len(angles)) if rotation.kind == "halves" else (2 * angles, 2 * angles + 1)
    turned = x.copy()
    turned[..., a] = x[..., a] * cos - x[..., b] * sin
    turned[..., b] = x[..., b] * cos + x[..., a] * sin
    return turned


def _rewrite(editor: Editor, node: ir.Node, found: list[Match], rotation: Rotation) -> None:
    """The clean-up that follows cancels the layouts, and lets all layers share one pair of tables."""
    build, columns = Builder.before(node), rotation.columns
    bounds = [build.ints(each) for each in (columns.start, columns.stop, 1, columns.step)]
    cos, sin = (
        build.Slice(build.Reshape(table, build.ints(-1, rotation.width)), *bounds)
        for table in (rotation.cos, rotation.sin)
    )
    for match in found:
        editor.replace(match.after, match.before)
    layer = causal_attention.read(node)
    shape = replace(layer.shape, rotary=rotation.kind, rotary_size=2 * len(columns))
    editor.replace(
        node.outputs[0], causal_attention.write(build, replace(layer, shape=shape, cos=cos, sin=sin))
    )
