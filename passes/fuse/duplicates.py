"""Finds nodes that compute what an earlier node has computed."""

from __future__ import annotations

from collections.abc import Hashable, Sequence

import onnx_ir as ir

from tensorsmith.dialect import DOMAIN, linear
from tensorsmith.graph.builder import MODULE, RANDOM, has_subgraph
from tensorsmith.passes.fuse.editor import Editor
from tensorsmith.passes.fuse.matching import constant
from tensorsmith.passes.fuse.shape_arithmetic import LONGEST


class Duplicates:
    """Lasts for one sweep."""

    def __init__(self) -> None:
        self._first: dict[Hashable, ir.Node] = {}

    def find(self, editor: Editor, node: ir.Node) -> Sequence[ir.Value] | None:
        if node.domain not in ("", DOMAIN) or node.op_type.startswith(RANDOM) or has_subgraph(node):
            return None
        key = _meaning(editor, node)
        first = self._first.get(key)
        if first is None or first.graph is None:
            self._first[key] = node
            return None
        return first.outputs


def _meaning(editor: Editor, node: ir.Node) -> Hashable:
    if (contents := editor.sizes.contents(node.outputs[0])) is not None:
        return node.outputs[0].dtype, contents.shape, tuple(contents.flat)
    attributes = tuple((name, _attribute(node.attributes[name])) for name in sorted(node.attributes))
    present = tuple(bool(value.name) for value in node.outputs)
    # An adapter reaches a layer's own calls, and not a read of its weight from elsewhere.
    scope = node.metadata_props.get(MODULE) if linear.matches(node) else None
    return node.domain, node.op_type, scope, attributes, present, tuple(map(_input, node.inputs))


def _attribute(attribute: ir.Attr) -> Hashable:
    return bytes(ir.serde.serialize_attribute(attribute).SerializeToString(deterministic=True))


def _input(value: ir.Value | None) -> Hashable:
    array = constant(value, LONGEST)
    return value if array is None else (array.dtype, array.shape, array.tobytes())
