"""What a fusion works with: the graph, its sizes, a way to replace a value and a way to decline."""

from __future__ import annotations

from collections.abc import Callable, Collection, Hashable

import onnx_ir as ir

from tensorsmith.dialect import embedding_bag, linear
from tensorsmith.graph.builder import MODULE, Builder, remove, replace
from tensorsmith.passes.base import PassLog
from tensorsmith.passes.fuse.sizes import Sizes


class NearMiss(Exception):
    """The pattern is there, but fusing it is unsafe. It is raised before anything is changed."""


class Editor:
    def __init__(
        self, model: ir.Model, log: PassLog, from_onnx: bool, precision_of: Callable[[str], Hashable]
    ) -> None:
        self.graph = model.graph
        self.log = log
        self.from_onnx = from_onnx
        self.precision_of = precision_of
        self.sizes = Sizes(model)

    def before(self, value: ir.Value) -> Builder:
        """Builds where `value` is computed, and so where all that it depends on is at hand."""
        return Builder(self.graph, value.producer())

    def replace(self, old: ir.Value, new: ir.Value) -> None:
        """Also removes the nodes that only `old` needed, so that they no longer count as readers."""
        self.sizes.inherit(old, new)
        replace(old, new)
        waiting = [old.producer()]
        while waiting:
            node = waiting.pop()
            if node is None or node.graph is None or any(map(is_read, node.outputs)):
                continue
            waiting += [value.producer() for value in node.inputs if value is not None]
            remove(node)

    def replace_with_layer(self, old: ir.Value, layer: linear.Linear, origin: ir.Node) -> None:
        """Writes `layer` in the place of `old`, as a part of the module that `origin` is from."""
        new = linear.write(self.before(old), layer)
        keep_module(origin, new)
        self.replace(old, new)


def at_each_node(name: str, fuse: Callable[[Editor, ir.Node], bool]) -> Callable[[Editor], None]:
    """Tries `fuse` at every node. It gives False where the node is no candidate, and that is not reported."""

    def sweep(editor: Editor) -> None:
        for node in tuple(editor.graph):
            try:
                if node.graph is not None and fuse(editor, node):
                    editor.log.applied[name] += 1
            except NearMiss as miss:
                editor.log.decline(name, place(node), str(miss))

    return sweep


def keep_module(origin: ir.Node, value: ir.Value) -> None:
    if (node := value.producer()) is not None:
        node.metadata_props.pop(MODULE, None)
        if MODULE in origin.metadata_props:
            node.metadata_props[MODULE] = origin.metadata_props[MODULE]


def is_read(value: ir.Value) -> bool:
    return bool(value.uses()) or value.is_graph_output()


def place(node: ir.Node) -> str:
    """Where the report says that a node is."""
    if linear.matches(node):
        return linear.read(node).name
    if embedding_bag.matches(node):
        return ", ".join(lookup.name for lookup in embedding_bag.read(node))
    return node.metadata_props.get(MODULE) or node.name or f"{node.op_type} {node.outputs[0].name}"


def other_use(value: ir.Value, readers: Collection[ir.Node]) -> str | None:
    """How `value` is needed beyond `readers`, if it is."""
    if value.is_graph_output():
        return "is also an output of the model"
    for reader in value.consumers():
        if reader not in readers:
            nested = reader.graph is not value.graph
            return "is also read inside a subgraph" if nested else f"has a second reader, {reader.op_type}"
    return None


def require_private(nodes: Collection[ir.Node], result: ir.Value) -> None:
    """Declines unless `result` is all that the rest of the graph needs from `nodes`."""
    for node in nodes:
        for value in node.outputs:
            if value is not result and (use := other_use(value, nodes)):
                raise NearMiss(f"the result of {node.op_type} {use}")


def require_float32(value: ir.Value) -> None:
    if value.dtype != ir.DataType.FLOAT:
        found = "an unknown type" if value.dtype is None else value.dtype.name.lower()
        raise NearMiss(f"it computes in {found}, not float32")
