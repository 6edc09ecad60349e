"""The transposes that split and join the heads around a 4-D `Attention` go into its 3-D form."""

from __future__ import annotations

from dataclasses import dataclass

import onnx_ir as ir

from tensorsmith.graph.builder import Builder, producer, required
from tensorsmith.passes.fuse.editor import Editor, NearMiss, other_use
from tensorsmith.passes.fuse.matching import is_op, permutation, readers

HEADS_FIRST = (0, 2, 1, 3)


@dataclass(frozen=True)
class Match:
    splits: list[ir.Node]
    join: ir.Node


def fuse(editor: Editor, node: ir.Node) -> bool:
    if not is_op(node, "Attention") or editor.sizes.rank(required(node, 0)) != 4:
        return False
    if (found := _match(node)) is None:
        return False
    _rewrite(editor, node, found, _check(editor, node, found))
    return True


def _match(node: ir.Node) -> Match | None:
    splits = [
        each for value in node.inputs[:3] if (each := producer(value, "Transpose")) and _swaps_heads(each)
    ]
    joins = list(filter(_swaps_heads, readers(node.outputs[0], "Transpose")))
    return Match(splits, joins[0]) if splits and joins else None


def _swaps_heads(transpose: ir.Node) -> bool:
    return permutation(transpose, 4) == HEADS_FIRST


def _check(editor: Editor, node: ir.Node, found: Match) -> list[tuple[int, int]]:
    """Gives the number and the width of the heads of the queries, the keys and the values."""
    if len(found.splits) < 3:
        raise NearMiss("its queries, keys or values are changed after their heads are split")
    if len(node.outputs) > 1 or any(value is not None for value in node.inputs[4:]):
        raise NearMiss("it has a cache, or gives out its scores")
    for value, reader in ((node.outputs[0], found.join), *((each.outputs[0], node) for each in found.splits)):
        if use := other_use(value, [reader]):
            raise NearMiss(f"a tensor of separate heads {use}")
    heads = []
    for split in found.splits:
        match editor.sizes.of(required(split, 0)):
            case (_, _, int(count), int(width)) if count and width:
                heads.append((count, width))
            case _:
                raise NearMiss("the number or the width of its heads is not fixed")
    return heads


def _rewrite(editor: Editor, node: ir.Node, found: Match, heads: list[tuple[int, int]]) -> None:
    """The reshapes written here cancel against the model's own in the clean-up that follows."""
    build = Builder.before(node)
    inputs = [
        build.Reshape(split.inputs[0], build.ints(0, 0, count * width))
        for split, (count, width) in zip(found.splits, heads, strict=True)
    ]
    attributes = {name: each.value for name, each in node.attributes.items()}
    attributes |= {"q_num_heads": heads[0][0], "kv_num_heads": heads[1][0]}
    y = build.Attention(*inputs, *node.inputs[3:], **attributes)
    editor.replace(found.join.outputs[0], build.Reshape(y, build.ints(0, 0, heads[0][0], heads[2][1])))
