"""Writes new nodes and weights into a graph, in front of the node that they replace."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from typing import Any, TypeVar

import numpy as np
import onnx_ir as ir
from numpy.typing import DTypeLike

Operand = ir.Value | None
T = TypeVar("T")

MODULE = "tensorsmith.module"
"""The key in a node's `metadata_props` for the path of the PyTorch module that it came from."""
ALIASES = "tensorsmith.aliases"
"""The key in a tied weight's `metadata_props` for a JSON list of all its names in the source."""
HOLDERS = "tensorsmith.holders"
"""Beside `ALIASES`: a JSON map from each module path to the first that is the same attribute of the same parent."""
UNUSED = "tensorsmith.unused"
"""The key in an exported graph's `metadata_props` for a JSON list of the linear layers that no output needs."""
RANDOM = ("Random", "Bernoulli", "Multinomial", "Dropout")
"""How the names begin of operators that may give other values each time."""


class Builder:
    """`build.Add(x, y)` adds a standard operator in front of `anchor` and returns its output.

    Every name is new to the graph and its subgraphs, since a reused one silently corrupts a saved model.
    """

    def __init__(self, graph: ir.Graph, anchor: ir.Node | None = None) -> None:
        self.graph = graph
        self.anchor = anchor
        self._made: dict[Hashable, Any] = {}

    @classmethod
    def before(cls, node: ir.Node) -> Builder:
        if node.graph is None:
            raise ValueError(f"{node.name} belongs to no graph")
        return cls(node.graph, node)

    def __getattr__(self, op_type: str) -> Callable[..., ir.Value]:
        if not op_type[0].isupper():
            raise AttributeError(op_type)
        return lambda *inputs, **attributes: self.node(op_type, inputs, attributes).outputs[0]

    def node(
        self,
        op_type: str,
        inputs: Sequence[Operand],
        attributes: dict[str, Any] | None = None,
        *,
        domain: str = "",
        outputs: int = 1,
    ) -> ir.Node:
        given = list(inputs)
        while given and given[-1] is None:
            given.pop()
        name = self.fresh(op_type)
        results = [ir.Value(name=self.fresh(op_type.lower())) for _ in range(outputs)]
        node = ir.node(op_type, given, attributes, domain=domain, outputs=results, name=name)
        if self.anchor is None:
            self.graph.append(node)
        else:
            self.graph.insert_before(self.anchor, node)
            if MODULE in self.anchor.metadata_props:
                node.metadata_props[MODULE] = self.anchor.metadata_props[MODULE]
        return node

    def weight(self, name: str, tensor: ir.TensorProtocol) -> ir.Value:
        """A new initializer, named after `name`."""
        shape = ir.Shape(tensor.shape.numpy())
        value = ir.Value(
            name=self.fresh(name), shape=shape, type=ir.TensorType(tensor.dtype), const_value=tensor
        )
        self.graph.register_initializer(value)
        return value

    def constant(self, value: object, dtype: DTypeLike) -> ir.Value:
        return self.weight("constant", ir.Tensor(np.asarray(value, dtype)))

    def ints(self, *values: int) -> ir.Value:
        """A list of int64, as shapes and axes are given."""
        return self.constant(values, np.int64)

    def once(self, key: Hashable, make: Callable[[], T]) -> T:
        """What `make` gave the first time that this builder was asked for `key`: a way to share weights."""
        if key not in self._made:
            self._made[key] = make()
        made: T = self._made[key]
        return made

    def fresh(self, stem: str) -> str:
        taken = self._taken()
        number = len(taken)
        while (name := f"{stem}__{number}") in taken:
            number += 1
        taken.add(name)
        return name

    def share_names(self) -> None:
        """Makes the names that builders give inside subgraphs new to the graphs around them too."""
        for inner in self.graph.subgraphs():
            inner.meta["taken_names"] = inner, self._taken()

    def _taken(self) -> set[str | None]:
        # The set lives on the graph, so that it is gathered once and shared by all builders. A clone inherits
        # the entry but gathers its own, or its names would depend on what other clones had been through.
        if self.graph.meta.get("taken_names", (None,))[0] is not self.graph:
            self.graph.meta["taken_names"] = self.graph, _names_in(self.graph)
        taken: set[str | None] = self.graph.meta["taken_names"][1]
        return taken


def _names_in(graph: ir.Graph) -> set[str | None]:
    names: set[str | None] = set()
    for inner in (graph, *graph.subgraphs()):
        names.update(value.name for value in (*inner.inputs, *inner.initializers.values()))
        names.update(node.name for node in inner)
        names.update(value.name for node in inner for value in node.outputs)
    return names


def replace(old: ir.Value, new: ir.Value) -> None:
    """Makes every reader of `old` read `new`. A graph output keeps its name and its declared type."""
    if old.is_graph_output():
        graph, producer = old.graph, new.producer()
        if graph is None:
            raise ValueError(f"{old.name} belongs to no graph")
        if producer is None or producer.graph is not graph or new.is_graph_output():
            # An input, a weight or another output has a name of its own to keep.
            source, new = new, Builder(graph).Identity(new)
            for node, index in tuple(old.uses()):
                node.replace_input_with(index, source)
        new.name, old.name = old.name, Builder(graph).fresh("replaced")
        new.type, new.shape = old.type, old.shape
        for position, output in enumerate(graph.outputs):
            if output is old:
                graph.outputs[position] = new
    elif new.producer() is not None and not new.is_graph_output():
        new.type = new.type or old.type
        new.shape = old.shape if new.shape is None else new.shape
    for node, index in tuple(old.uses()):
        node.replace_input_with(index, new)


def replace_node(node: ir.Node, outputs: Sequence[ir.Value]) -> None:
    for old, new in zip(node.outputs, outputs, strict=True):
        replace(old, new)
    remove(node)


def remove(node: ir.Node) -> None:
    """Takes out a node whose outputs nothing reads any more."""
    if node.graph is not None:
        node.graph.remove(node, safe=True)


def producer(value: ir.Value | None, *op_types: str) -> ir.Node | None:
    """The node that computes `value`, if it is one of these standard operators."""
    node = None if value is None else value.producer()
    return node if node is not None and node.domain == "" and node.op_type in op_types else None


def has_subgraph(node: ir.Node) -> bool:
    return any(
        each.type in (ir.AttributeType.GRAPH, ir.AttributeType.GRAPHS) for each in node.attributes.values()
    )


def operand(node: ir.Node, index: int) -> Operand:
    """An optional input."""
    return node.inputs[index] if index < len(node.inputs) else None


def required(node: ir.Node, index: int) -> ir.Value:
    value = operand(node, index)
    if value is None:
        raise ValueError(f"{node.op_type} {node.name} lacks input {index}")
    return value


def tensor_of(value: ir.Value) -> ir.TensorProtocol:
    """The contents of a value that is known to be a weight."""
    if value.const_value is None:
        raise ValueError(f"{value.name} is not a weight")
    return value.const_value
