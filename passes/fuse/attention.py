"""`softmax(scale * q @ kᵀ + mask) @ v`, however it is written out, becomes `Attention`."""

from __future__ import annotations

import math
from dataclasses import dataclass

import onnx_ir as ir

from tensorsmith.graph.builder import Builder, producer, required
from tensorsmith.passes.fuse import masks
from tensorsmith.passes.fuse.editor import Editor, NearMiss, other_use, require_float32, require_private
from tensorsmith.passes.fuse.matching import either_order, is_op, permutation, readers, scalar, stored

MOST_STEPS = 5
"""How many scalings and masks may stand between the product and the softmax."""


@dataclass(frozen=True)
class Match:
    product: ir.Node
    steps: list[float | masks.Mask]
    """What is done to the product, in order."""
    softmax: ir.Node
    mix: ir.Node
    nodes: list[ir.Node]


def fuse(editor: Editor, node: ir.Node, *, trust_masks: bool = False) -> bool:
    """`trust_masks` is for a caller that will evaluate them, where their sizes cannot be proved."""
    if (found := _match(node)) is None:
        return False
    _check(editor, found, trust_masks)
    _rewrite(editor, found)
    return True


def _match(softmax: ir.Node) -> Match | None:
    if not is_op(softmax, "Softmax") or not (scores := _scores(required(softmax, 0), MOST_STEPS)):
        return None
    weights, guard = softmax.outputs[0], []
    for test in readers(weights, "IsNaN"):
        for where in readers(test.outputs[0], "Where"):
            if scalar(where.inputs[1]) == 0 and where.inputs[2] is softmax.outputs[0]:
                weights, guard = where.outputs[0], [test, where]
    nodes, steps = scores
    for mix in readers(weights, "MatMul"):
        if mix.inputs[0] is weights and mix.inputs[1] is not weights:
            return Match(nodes[0], steps, softmax, mix, [*nodes, softmax, *guard, mix])
    return None


def _scores(value: ir.Value, depth: int) -> tuple[list[ir.Node], list[float | masks.Mask]] | None:
    """The nodes from the product of queries and keys to `value`, and what each after the first does."""
    if node := producer(value, "MatMul"):
        return ([node], []) if stored(node.inputs[1]) is None else None
    if depth == 0 or (node := value.producer()) is None:
        return None
    options: list[tuple[ir.Value, float | masks.Mask]] = [*_scalings(node), *masks.readings(node)]
    for source, step in options:
        if earlier := _scores(source, depth - 1):
            return [*earlier[0], node], [*earlier[1], step]
    return None


def _scalings(node: ir.Node) -> list[tuple[ir.Value, float]]:
    if is_op(node, "Div") and (divisor := scalar(node.inputs[1])):
        return [(required(node, 0), 1 / divisor)]
    pairs = either_order(node) if is_op(node, "Mul") else ()
    return [(x, factor) for x, other in pairs if (factor := scalar(other)) is not None]


def _check(editor: Editor, found: Match, trust_masks: bool) -> None:
    sizes, scores = editor.sizes, found.product.outputs[0]
    require_float32(scores)
    q, k, v = (
        sizes.of(required(*at)) or () for at in ((found.product, 0), (found.product, 1), (found.mix, 1))
    )
    if not len(q) == len(k) == len(v) or len(q) not in (3, 4):
        raise NearMiss("its queries, keys and values do not all have three axes, or all four")
    if not q[:-2] == k[:-2] == v[:-2]:
        raise NearMiss("its queries, keys and values are not known to have the same batch and heads")
    if 0 in (*q, *k, *v):
        raise NearMiss("one of its axes is empty")
    if found.softmax.attributes.get_int("axis", -1) not in (-1, len(q) - 1):
        raise NearMiss("its softmax is over another axis than the keys'")
    require_private(found.nodes, found.mix.outputs[0])
    if not trust_masks and not sizes.same(scores, required(found.mix, 0)):
        raise NearMiss("its mask may broadcast the scores to a larger shape")
    scales = [step for step in found.steps if isinstance(step, float)]
    if found.steps[: len(scales)] != scales:
        raise NearMiss("its scores are scaled after they are masked")
    if not all(0 < scale < math.inf for scale in scales):
        raise NearMiss("its scale is not a positive number")
    masks.check([step for step in found.steps if isinstance(step, masks.Mask)])


def _rewrite(editor: Editor, found: Match) -> None:
    build = editor.before(found.mix.outputs[0])
    rank = editor.sizes.rank(found.product.outputs[0]) or 0
    q, q_scale = _unscaled(editor, required(found.product, 0))
    k, k_scale = _keys(editor, build, required(found.product, 1), rank)
    scale = q_scale * k_scale * math.prod(step for step in found.steps if isinstance(step, float))
    mask = masks.write(editor, build, [step for step in found.steps if isinstance(step, masks.Mask)], q, k)
    heads = {"q_num_heads": 1, "kv_num_heads": 1} if rank == 3 else {}
    editor.replace(
        found.mix.outputs[0], build.Attention(q, k, found.mix.inputs[1], mask, scale=scale, **heads)
    )


def _unscaled(editor: Editor, value: ir.Value) -> tuple[ir.Value, float]:
    node = value.producer()
    if node is not None and not other_use(value, value.consumers()[:1]):
        for x, scale in _scalings(node):
            if 0 < scale < math.inf and editor.sizes.same(x, value):
                return x, scale
    return value, 1.0


def _keys(editor: Editor, build: Builder, transposed: ir.Value, rank: int) -> tuple[ir.Value, float]:
    """The keys as `[..., keys, width]`, and the scale that was applied to them."""
    transposed, scale = _unscaled(editor, transposed)
    swap = (*range(rank - 2), rank - 1, rank - 2)
    node = producer(transposed, "Transpose")
    keys = required(node, 0) if node and permutation(node, rank) == swap else _through_3d(editor, transposed)
    if keys is None:
        return build.Transpose(transposed, perm=list(swap)), scale
    keys, more = _unscaled(editor, keys)
    return keys, scale * more


def _through_3d(editor: Editor, transposed: ir.Value) -> ir.Value | None:
    """PyTorch's exporter merges the batch and the heads in order to transpose, and then parts them again."""
    outer = producer(transposed, "Reshape")
    middle = producer(outer.inputs[0], "Transpose") if outer else None
    inner = producer(middle.inputs[0], "Reshape") if middle else None
    if middle is None or inner is None or permutation(middle, 3) != (0, 2, 1):
        return None
    keys = required(inner, 0)
    before, merged, after = (editor.sizes.of(each) or () for each in (keys, inner.outputs[0], transposed))
    return keys if before[-2:] == merged[-2:] and after == (*before[:-2], *before[:-3:-1]) else None
