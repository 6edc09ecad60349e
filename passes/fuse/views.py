"""Shortens chains of transposes and of reshapes, and frees a reshape from the nodes that compute its target."""

from __future__ import annotations

import onnx_ir as ir

from tensorsmith.graph.builder import Builder, producer, required
from tensorsmith.passes.fuse.editor import Editor, other_use
from tensorsmith.passes.fuse.matching import is_op, permutation, stored
from tensorsmith.passes.fuse.shape_rules import slice_bounds
from tensorsmith.passes.fuse.symbols import Dims

RESHAPES = ("Reshape", "Flatten", "Squeeze", "Unsqueeze")


def columns_of(editor: Editor, part: ir.Value) -> range | None:
    """Which columns a `Split` or a `Slice` gives, if it cuts no other axis."""
    node = producer(part, "Split", "Slice")
    whole = node and editor.sizes.of(required(node, 0))
    if node is None or not whole or not isinstance(whole[-1], int):
        return None
    last = (-1, len(whole) - 1)
    if node.op_type == "Slice":
        match slice_bounds(editor.sizes, node):
            case [(axis, int(start), int(end))] if axis in last:
                return range(whole[-1])[start:end]
        return None
    pieces = [editor.sizes.of(each) for each in node.outputs[: node.outputs.index(part) + 1]]
    widths = [piece[-1] for piece in pieces if piece and isinstance(piece[-1], int)]
    if node.attributes.get_int("axis", 0) not in last or len(widths) < len(pieces):
        return None
    return range(sum(widths[:-1]), sum(widths))


def join_transposes(editor: Editor, node: ir.Node) -> list[ir.Value] | None:
    if not is_op(node, "Transpose") or not (inner := producer(node.inputs[0], "Transpose")):
        return None
    if (rank := editor.sizes.rank(node.outputs[0])) is None:
        return None
    order = [permutation(inner, rank)[axis] for axis in permutation(node, rank)]
    if order == list(range(rank)):
        return [required(inner, 0)]
    if other_use(inner.outputs[0], [node]):
        return None
    return [Builder.before(node).Transpose(inner.inputs[0], perm=order)]


def simplify_reshape(editor: Editor, node: ir.Node) -> list[ir.Value] | None:
    if not is_op(node, *RESHAPES) or (wanted := editor.sizes.of(node.outputs[0])) is None:
        return None
    sources = [required(node, 0)]
    if inner := producer(sources[0], *RESHAPES):
        sources.insert(0, required(inner, 0))
    for source in sources:
        if editor.sizes.of(source) == wanted:
            return [source]
    if not is_op(node, "Reshape"):
        return None
    for source in sources:
        simpler = source is not node.inputs[0] or stored(node.inputs[1]) is None
        if simpler and (target := _constant_target(editor.sizes.of(source), wanted)) is not None:
            build = Builder.before(node)
            return [build.Reshape(source, build.ints(*target))]
    return None


def _constant_target(source: Dims | None, wanted: Dims) -> list[int] | None:
    """0 keeps an axis of the source, and -1 stands for what is left."""
    if source is None or 0 in wanted:
        return None
    target = [
        size if isinstance(size, int) else 0 if source[axis : axis + 1] == (size,) else -1
        for axis, size in enumerate(wanted)
    ]
    # What is left cannot be worked out beside a kept axis, which may be empty.
    return None if target.count(-1) > 1 or (-1 in target and 0 in target) else target
