"""Finds a model's standard `Attention` nodes, and turns each into `CausalAttention`."""

from __future__ import annotations

from functools import partial

import numpy as np
import onnx_ir as ir

from tensorsmith.compiler.export.as_decoder.probe import Seen
from tensorsmith.compiler.export.as_decoder.refusal import Refusal
from tensorsmith.dialect import causal_attention
from tensorsmith.dialect.causal_attention import Attention, Heads
from tensorsmith.graph.builder import MODULE, Builder, operand, producer, replace, required
from tensorsmith.graph.checking import infer_shapes, prune
from tensorsmith.passes.base import PassLog
from tensorsmith.passes.fuse import attention as written_out
from tensorsmith.passes.fuse.cleanup import clean_up
from tensorsmith.passes.fuse.editor import Editor, at_each_node, place
from tensorsmith.passes.fuse.matching import is_op
from tensorsmith.passes.fuse.views import RESHAPES
from tensorsmith.signature import Array

REPEATING = (*RESHAPES, "Expand", "Tile", "Transpose", "Identity")
"""The operators with which models give each query head a copy of its keys and values."""
ROUNDS = 2
"""The second builds on the sizes that the first finds."""


def find_attention(model: ir.Model, from_onnx: bool) -> list[ir.Node]:
    """Also cleans the graph up, so that layers share their masks and tables, and fuses written-out attention."""
    log = PassLog("page_kv")
    for _ in range(ROUNDS):
        infer_shapes(model)
        log.declined.clear()
        editor = Editor(model, log, from_onnx, lambda module: None)
        clean_up(editor)
        at_each_node("attention", partial(written_out.fuse, trust_masks=True))(editor)
        prune(model)
    layers = [node for node in model.graph if is_op(node, "Attention")]
    if not layers:
        near = "".join(f" ({each.where} is not one, since {each.reason})" for each in log.declined[:1])
        raise Refusal(f"it has no standard `Attention` operator in its main graph{near}")
    for node in layers:
        if any(value is not None for value in node.inputs[4:]):
            raise Refusal(
                f"the attention {place(node)} takes a past or key lengths that the model makes itself"
            )
        if any(value.uses() for value in node.outputs[1:]):
            raise Refusal(f"the model reads the cache or the scores of the attention {place(node)}")
        node.resize_outputs(1)
    return layers


def look_up_angles(graph: ir.Graph) -> None:
    """A `RotaryEmbedding` that takes positions refuses more tokens than its tables have rows. A step may have more."""
    for node in graph:
        if is_op(node, "RotaryEmbedding") and (positions := operand(node, 3)) is not None:
            for index in (1, 2):
                node.replace_input_with(index, Builder.before(node).Gather(node.inputs[index], positions))
            node.resize_inputs(3)


def origins(value: ir.Value) -> list[ir.Value]:
    """What `value` may be a repetition of, earliest first, and then `value`."""
    node = producer(value, *REPEATING)
    return [*(origins(required(node, 0)) if node else ()), value]


def read_heads(node: ir.Node, seen: Seen, length: int) -> Heads:
    """`seen` has the `origins` of its operands. Heads that a model has folded into the batch count as heads."""
    query, key, value = (_by_head(node, index, seen) for index in range(3))
    if query.dtype != np.float32:
        raise Refusal(f"the attention {place(node)} computes in {query.dtype}, and not in float32")
    if not query.shape[1] == key.shape[1] == length:
        raise Refusal(
            f"the attention {place(node)} has {query.shape[1]} queries and {key.shape[1]} keys for {length} tokens"
        )
    return Heads(
        heads=len(query),
        kv_heads=max(len(_unrepeated(node, index, seen)[1]) for index in (1, 2)),
        head_size=query.shape[2],
        value_size=value.shape[2],
        scale=node.attributes.get_float("scale", 0.0) or query.shape[2] ** -0.5,
        softcap=node.attributes.get_float("softcap", 0.0),
        module=node.metadata_props.get(MODULE, ""),
    )


def make_causal(node: ir.Node, shape: Heads, seen: Seen) -> None:
    build = Builder.before(node)
    flat = []
    for index, width in enumerate(shape.widths):
        source, heads, order = _unrepeated(node, index, seen)
        if index == 0 or len(heads) != shape.kv_heads:
            source = required(node, index)
            order = _tokens_first(seen[source])
        rows = source if order == sorted(order) else build.Transpose(source, perm=order)
        flat.append(build.Reshape(rows, build.ints(1, -1, width)))
    mixed = causal_attention.write(build, Attention(shape, flat[0], flat[1], flat[2], build.graph.inputs[1]))

    query = seen[required(node, 0)]
    order = _tokens_first(query)
    sizes = [*query.shape[:-2], -1, query.shape[-1] // shape.head_size * shape.value_size]
    mixed = build.Reshape(mixed, build.ints(*(sizes[axis] for axis in order)))
    replace(node.outputs[0], build.Transpose(mixed, perm=np.argsort(order).tolist()))


def _by_head(node: ir.Node, index: int, seen: Seen) -> Array:
    """An operand as `[heads, tokens, size]`."""
    array = seen[required(node, index)]
    if array.ndim == 3:
        heads = node.attributes["kv_num_heads" if index else "q_num_heads"].as_int()
        array = array.reshape(*array.shape[:2], heads, -1).swapaxes(1, 2)
    return array.reshape(-1, *array.shape[2:])


def _tokens_first(operand: Array) -> list[int]:
    """The order of an operand's axes that runs through tokens, then heads. A batch of 1 stays in front."""
    if operand.ndim == 3:
        return [0, 1, 2] if len(operand) == 1 else [1, 0, 2]
    return [0, 2, 1, 3] if len(operand) == 1 else [2, 0, 1, 3]


def _unrepeated(node: ir.Node, index: int, seen: Seen) -> tuple[ir.Value, Array, list[int]]:
    """Where an operand has each head once, those heads, and the order of that value's axes by token."""
    given, repeated = required(node, index), _by_head(node, index, seen)
    for value in reversed(origins(given)):
        if (array := seen[value]).ndim == 4 and len(array) == 1 and 0 < array.size < repeated.size:
            for heads, order in ((array[0], [0, 2, 1, 3]), (array[0].swapaxes(0, 1), [0, 1, 2, 3])):
                if np.array_equal(np.repeat(heads, repeated.size // array.size, axis=0), repeated):
                    return value, heads, order
    return given, repeated, _tokens_first(seen[given])
