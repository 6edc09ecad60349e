"""Turns each `Gather` of a float matrix's rows into a lookup that is not pooled."""

from __future__ import annotations

import onnx_ir as ir

from tensorsmith.dialect import DOMAIN, VERSION, embedding_bag
from tensorsmith.graph.builder import Builder, remove, replace, required, tensor_of
from tensorsmith.passes.base import PassLog
from tensorsmith.passes.recognise.constants import constant
from tensorsmith.passes.recognise.ids import from_start, source_inputs
from tensorsmith.passes.recognise.weights import View, Weights, view_of

ACTION = "table lookup"


def table_of(node: ir.Node) -> View | None:
    """The table whose rows `node` gathers."""
    if node.domain != "" or node.op_type != "Gather" or node.attributes.get_int("axis", 0) not in (0, -2):
        return None
    view = view_of(node.inputs[0])
    return view if view is not None and len(view.shape) == 2 and 0 not in view.shape else None


def recognise_lookups(model: ir.Model, log: PassLog, weights: Weights) -> None:
    for node in tuple(model.graph):
        if (table := table_of(node)) is None or constant(required(node, 1)) is not None:
            continue
        name, ids, results = str(table.root.name), required(node, 1), list(node.outputs)
        if table.dtype != ir.DataType.FLOAT:
            readers = node.outputs[0].consumers()
            if node.outputs[0].is_graph_output() or not all(map(_widens, readers)):
                log.decline(ACTION, name, f"its rows are used as {table.dtype.numpy()}, not float32")
                continue
            results = [reader.outputs[0] for reader in readers]
        build = Builder.before(node)
        rows, dim = table.shape
        lookup = embedding_bag.Lookup(
            name, weights.get(table), from_start(build, ids, rows), dim, source=source_inputs(ids)
        )
        [found] = embedding_bag.write(build, [lookup])
        for result in results:
            replace(result, found)
        if results[0] is node.outputs[0]:
            remove(node)
        if (stored := tensor_of(table.root).dtype) != ir.DataType.FLOAT:
            log.notes.append(
                f"Table {name} is widened from {stored.numpy()}. `quantize_tables` narrows it again."
            )
        model.opset_imports[DOMAIN] = VERSION
        log.applied[ACTION] += 1


def _widens(node: ir.Node) -> bool:
    return node.op_type == "Cast" and node.attributes["to"].as_int() == ir.DataType.FLOAT
