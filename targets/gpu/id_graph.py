"""Cuts out the nodes that compute ids, so that the host can check them. A GPU answers a bad id with no error."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import onnx_ir as ir

from tensorsmith.dialect import DOMAIN, embedding_bag
from tensorsmith.gpu import GpuRecord, IdCheck
from tensorsmith.graph import files
from tensorsmith.graph.builder import Builder, required
from tensorsmith.graph.checking import prune
from tensorsmith.graph.extraction import behind
from tensorsmith.graph.tensors import dims
from tensorsmith.targets.gpu.order import Order

FILE = "ids.onnx"
CHOOSING = ("ArgMax", "ArgMin", "TopK")
RESHAPING = ("Identity", "Cast", "Reshape", "Flatten", "Squeeze", "Unsqueeze", "Transpose", "Expand")
COSTLY = ("MatMul", "Gemm", "Conv", "Einsum", "Attention", "If", "Loop", "Scan")


def write_id_graph(model: ir.Model, order: Order, folder: Path, record: GpuRecord) -> GpuRecord:
    """`record`, with the checks that the signature's ranges leave to do. `model` is not lowered yet."""
    if order.decoder or order.split_axes is not None:
        # The runtime makes a step's inputs itself, from ids that it has checked. A split has one graph for all parts.
        return record
    model, checks, notes, outputs = model.clone(), [], [], []
    ranges = {spec.name: spec.id_range for spec in order.signature.inputs if spec.id_range}
    build = Builder(model.graph)
    for ids, table, rows, wraps in list(_lookups(model)):
        origin = ids
        while (node := origin.producer()) and node.op_type in RESHAPING:
            origin = required(node, 0)
        if origin.name in ranges and ranges[origin.name][1] < rows:
            continue
        nodes, inputs = _behind(ids)
        if any(each.domain == DOMAIN or each.op_type in COSTLY for each in nodes):
            if not (node and node.op_type in CHOOSING):
                notes.append(
                    f"The ids of table {table!r} come from the model's own layers, and are not checked"
                )
        elif inputs:
            outputs.append(build.Cast(ids, to=ir.DataType.INT64))
            outputs[-1].dtype = ir.DataType.INT64
            checks.append(IdCheck(table, rows, ", ".join(sorted(inputs)), wraps))
    record = replace(record, notes=[*record.notes, *dict.fromkeys(notes)])
    if not checks:
        return record
    model.graph.outputs.clear()
    model.graph.outputs.extend(outputs)
    prune(model)
    for value in [value for value in model.graph.inputs if not value.uses()]:
        model.graph.inputs.remove(value)
    model.opset_imports.pop(DOMAIN, None)
    files.save(model, folder / FILE)
    return replace(record, id_graph=f"{folder.name}/{FILE}", id_checks=checks)


def _lookups(model: ir.Model) -> Iterator[tuple[ir.Value, str, int, bool]]:
    """The ids, the table's name, its rows, and whether a negative id counts from the end."""
    for node in model.graph:
        if embedding_bag.matches(node):
            yield from ((each.ids, each.name, each.rows, False) for each in embedding_bag.read(node))
        elif node.op_type == "Gather" and (table := required(node, 0)).const_value is not None:
            rows = dims(table.const_value)[node.attributes.get_int("axis", 0)]
            yield required(node, 1), str(table.name), rows, True


def _behind(ids: ir.Value) -> tuple[set[ir.Node], set[str]]:
    """The nodes and the inputs that `ids` depend on."""
    seen = behind([ids])
    nodes = {node for value in seen if (node := value.producer())}
    return nodes, {str(value.name) for value in seen if value.is_graph_input()}
