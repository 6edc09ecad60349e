"""Reads each run-time size in one place, so that `Shape` nodes do not hold on to intermediate results."""

from __future__ import annotations

import onnx_ir as ir

from tensorsmith.graph.builder import Builder, required
from tensorsmith.passes.fuse.editor import Editor
from tensorsmith.passes.fuse.matching import is_op


class Measures:
    """Lasts for one sweep. A size's source is an input that has it, or else the first value measured for it."""

    def __init__(self, editor: Editor) -> None:
        self._sources: dict[str, tuple[ir.Value, int]] = {}
        for value in editor.graph.inputs:
            self._offer(editor, value)

    def redirect(self, editor: Editor, node: ir.Node) -> list[ir.Value] | None:
        if not is_op(node, "Shape") or (wanted := editor.sizes.contents(node.outputs[0])) is None:
            return None
        measured = required(node, 0)
        self._offer(editor, measured)
        sources = [self._sources[size][0] for size in wanted if isinstance(size, str)]
        if measured.is_graph_input() or measured in sources:
            return None
        build, pieces = Builder.before(node), []
        for size in wanted:
            if isinstance(size, str):
                source, axis = self._sources[size]
                pieces.append(build.Shape(source, start=axis, end=axis + 1))
            else:
                pieces.append(build.ints(size))
        return [pieces[0] if len(pieces) == 1 else build.Concat(*pieces, axis=0)]

    def _offer(self, editor: Editor, value: ir.Value) -> None:
        for axis, size in enumerate(editor.sizes.of(value) or ()):
            if isinstance(size, str) and (size not in self._sources or _is_gone(self._sources[size][0])):
                self._sources[size] = value, axis


def _is_gone(value: ir.Value) -> bool:
    node = value.producer()
    return node is not None and node.graph is None
