"""Rewrites what would hide a graph's structure from a later pass's rules, without changing its answers."""

from __future__ import annotations

import onnx_ir as ir

from tensorsmith.graph.builder import Builder, operand, required
from tensorsmith.graph.checking import prune
from tensorsmith.passes.base import PassLog
from tensorsmith.passes.fuse.cleanup import clean_up
from tensorsmith.passes.fuse.editor import Editor
from tensorsmith.passes.fuse.matching import constant, is_op, readers, scalar


def simplify(model: ir.Model) -> ir.Model:
    """Changes and returns `model`: axes and bounds become constants, as after `fuse`, and chunks leave sequences."""
    prune(model)
    editor = Editor(model, PassLog("simplify"), from_onnx=False, precision_of=lambda module: None)
    clean_up(editor)
    # The size of a chunk may be worked out from the shape of an earlier one.
    while sum(_unroll(editor, node) for node in tuple(model.graph) if is_op(node, "SplitToSequence")):
        clean_up(editor)
    prune(model)
    return model


def _unroll(editor: Editor, node: ir.Node) -> bool:
    """PyTorch exports `split`, `chunk` and `unbind` as a sequence and reads of it. They become one `Split`."""
    x, sequence, axis = required(node, 0), node.outputs[0], node.attributes.get_int("axis", 0)
    reads = {each: scalar(each.inputs[1]) for each in readers(sequence, "SequenceAt")}
    positions = {each: int(position) for each, position in reads.items() if position is not None}
    if not positions or len(positions) < len(sequence.uses()) or sequence.is_graph_output():
        return False
    if (widths := _widths(editor, node, axis)) is None:
        return False
    if not all(-len(widths) <= position < len(widths) for position in positions.values()):
        return False
    build = Builder.before(node)
    parts = build.node("Split", [x, build.ints(*widths)], {"axis": axis}, outputs=len(widths)).outputs
    squeezes = operand(node, 1) is None and not node.attributes.get_int("keepdims", 1)
    results = {
        each: build.Squeeze(parts[position], build.ints(axis)) if squeezes else parts[position]
        for each, position in positions.items()
    }
    for each, result in results.items():
        editor.replace(each.outputs[0], result)
    return True


def _widths(editor: Editor, node: ir.Node, axis: int) -> list[int] | None:
    given, dims = constant(operand(node, 1)), editor.sizes.of(required(node, 0))
    if given is not None and given.ndim == 1:
        return [int(width) for width in given]
    if not dims or not isinstance(size := dims[axis], int) or (given is None and operand(node, 1)):
        return None
    width = 1 if given is None else int(given)
    return [min(width, size - start) for start in range(0, size, width)] if width > 0 else None
