"""Follows each lookup back to the model's inputs, to learn their valid ids and which offsets cut them."""

from __future__ import annotations

from dataclasses import replace

import numpy as np
import onnx_ir as ir

from tensorsmith.dialect import embedding_bag
from tensorsmith.dialect.embedding_bag import Lookup
from tensorsmith.graph.builder import operand, producer, required
from tensorsmith.graph.tensors import dims
from tensorsmith.passes.recognise.constants import constant
from tensorsmith.passes.recognise.ids import origins, source_inputs
from tensorsmith.signature import TensorSpec

KEEPS_SHAPE = ("Identity", "Cast")
KEEPS_EVERY_ELEMENT = (*KEEPS_SHAPE, "Reshape", "Flatten", "Squeeze", "Unsqueeze", "Transpose", "Expand")
MAKES_OFFSETS = (*KEEPS_EVERY_ELEMENT, "CumSum", "Sub", "Pad", "Concat", "Slice", "ScatterND")

Specs = dict[ir.Value, TensorSpec]


def mark_lookups(model: ir.Model, specs: Specs) -> tuple[TensorSpec, ...]:
    """`specs`, which has an entry for each input, with all that the lookups tell about them."""
    specs = dict(specs)
    for node in filter(embedding_bag.matches, model.graph):
        for lookup in embedding_bag.read(node):
            _mark_range(specs, lookup.ids, lookup.rows)
            _mark_offsets(specs, lookup)
    # Weights that are no float32 matrix are still gathered by ONNX's own operator, which wraps a negative id.
    for node in model.graph:
        if node.op_type == "Gather" and (table := required(node, 0).const_value) is not None:
            _mark_range(specs, required(node, 1), dims(table)[node.attributes.get_int("axis", 0)])
    return tuple(specs.values())


def _mark_range(specs: Specs, taken: ir.Value, table_rows: int) -> None:
    def fewest(rows: int | None) -> int:
        return min(table_rows, rows or table_rows)

    for value in specs.keys() & origins(taken):
        specs[value] = replace(specs[value], smallest_table=fewest(specs[value].smallest_table))
    ids = _behind(taken, KEEPS_EVERY_ELEMENT)
    if _is_integer_input(specs, ids):
        known = specs[ids].id_range
        specs[ids] = replace(specs[ids], id_range=(0, fewest(known[1] + 1 if known else None) - 1))
    elif node := producer(ids, "Gather", "Slice", "Split"):
        whole = _behind(required(node, 0), KEEPS_SHAPE)
        if not _is_integer_input(specs, whole):
            return
        spec = specs[whole]
        for axis in [spec.column_axis] if spec.column_rows else range(-len(spec.shape), 0):
            width = spec.shape[axis]
            if isinstance(width, int) and (
                columns := _columns(node, ids, (axis, axis + len(spec.shape)), width)
            ):
                rows = spec.column_rows or (None,) * width
                marked = tuple(
                    fewest(each) if column in columns else each for column, each in enumerate(rows)
                )
                specs[whole] = replace(spec, column_rows=marked, column_axis=axis)


def _columns(node: ir.Node, part: ir.Value, axis: tuple[int, int], width: int) -> set[int]:
    """The columns that `part` is, if it is whole columns and they are constant. `axis` is counted from both ends."""
    every = np.arange(width)
    first, second, axes, steps = (constant(operand(node, index)) for index in range(1, 5))
    if node.op_type == "Slice":
        if first is None or second is None or axes is None or axes.size != 1 or axes.item() not in axis:
            return set()
        plain = operand(node, 4) is None or (steps is not None and steps.tolist() == [1])
        return set(every[first.item() : second.item()].tolist()) if plain else set()
    if node.attributes.get_int("axis", 0) not in axis or (first is None and operand(node, 1) is not None):
        return set()
    if node.op_type == "Gather":
        return set() if first is None else set((first.ravel() % width).tolist())
    sizes = [-(-width // len(node.outputs))] * len(node.outputs) if first is None else first
    return set(np.split(every, np.cumsum(sizes))[node.outputs.index(part)].tolist())


def _mark_offsets(specs: Specs, lookup: Lookup) -> None:
    if lookup.offsets is None:
        return
    offsets, last, lengths = _behind(lookup.offsets, KEEPS_EVERY_ELEMENT), lookup.last_offset, False
    if (node := producer(offsets, "Slice")) and not last and _drops_last(node):
        offsets, last = _behind(required(node, 0), KEEPS_EVERY_ELEMENT), True
    if offsets not in specs and (summed := _summed_input(offsets)):
        offsets, last, lengths = summed, False, True
    if not _is_integer_input(specs, offsets) or len(specs[offsets].shape) != 1:
        return
    for flat in filter(None, (lookup.ids, lookup.weights)):
        for value in _inputs_along(specs, flat):
            if len(specs[value].shape) == 1 and value is not offsets:
                specs[value] = replace(specs[value], offsets=offsets.name)
                specs[offsets] = replace(specs[offsets], last_offset=last, lengths=lengths)


def _drops_last(node: ir.Node) -> bool:
    start, end, step = (constant(operand(node, index)) for index in (1, 2, 4))
    found = [None if each is None else each.tolist() for each in (start, end, step)]
    return found == [[0], [-1], None if operand(node, 4) is None else [1]]


def _summed_input(offsets: ir.Value) -> ir.Value | None:
    """The one input whose running sum `offsets` are, shifted in any of the usual ways to start at 0."""
    seen, waiting, summed = {offsets}, [offsets], False
    while waiting:
        node = waiting.pop().producer()
        if node is None or not source_inputs(node.outputs[0]) or node.op_type in ("Shape", "Size"):
            continue
        if node.op_type not in MAKES_OFFSETS:
            return None
        summed |= node.op_type == "CumSum"
        new = {value for value in node.inputs if value is not None} - seen
        seen |= new
        waiting += new
    inputs = [value for value in seen if value.is_graph_input()]
    return inputs[0] if summed and len(inputs) == 1 else None


def _inputs_along(specs: Specs, flat: ir.Value) -> list[ir.Value]:
    """The input that `flat` is or, where it is computed (hashed ids, say), those along the same named axis."""
    if (origin := _behind(flat, KEEPS_EVERY_ELEMENT)) in specs:
        return [origin]
    if flat.shape is None or flat.shape.is_static() or flat.shape.has_unknown_dim():
        return []
    return [value for value in specs if value.shape == flat.shape]


def _behind(value: ir.Value, op_types: tuple[str, ...]) -> ir.Value:
    while node := producer(value, *op_types):
        value = required(node, 0)
    return value


def _is_integer_input(specs: Specs, value: ir.Value) -> bool:
    return value in specs and np.dtype(specs[value].dtype).kind in "iu"
