"""The `cpu` target: ONNX Runtime, with our native kernels for lookups and narrow linear layers."""

from __future__ import annotations

from dataclasses import replace
from pathlib import Path

import onnx_ir as ir

from tensorsmith.artifact.manifest import TableRecord, TargetRecord
from tensorsmith.dialect import (
    collectives,
    distinct_rows,
    embedding_bag,
    experts,
    linear,
    packed_attention,
    paged_attention,
    route,
)
from tensorsmith.dialect.standard import lower
from tensorsmith.graph import files
from tensorsmith.graph.tensors import FileTensor, dims
from tensorsmith.progress import Advance
from tensorsmith.targets import onnx_file
from tensorsmith.targets.cpu import adapted, programs, table_files, towers


def build(model: ir.Model, folder: Path, advance: Advance) -> TargetRecord:
    folded = adapted.fold(model)
    has_towers = towers.suit(folded)
    lowered = lower(folded, keep=lambda node: is_native(node) or (has_towers and towers.is_small_layer(node)))
    taken = table_files.take_out(lowered)
    (towers if has_towers else programs).join(lowered)
    record = onnx_file.write(lowered, folder, advance)
    graph = files.load(folder.parent / record.model).graph
    lookups = [lookup for node in graph if embedding_bag.matches(node) for lookup in embedding_bag.read(node)]
    checked = {value for lookup in lookups for value in (lookup.ids, lookup.offsets)}
    for node in filter(distinct_rows.matches, graph):
        checked.update(old for old, new in zip(node.inputs, node.outputs[1:], strict=True) if new in checked)
    tables = [
        TableRecord(str(table.name), tensor.dtype.numpy().name, list(dims(tensor)), tensor.offset)
        for table in dict.fromkeys(lookup.table for lookup in lookups)
        if isinstance(tensor := table.const_value, FileTensor)
    ]
    return replace(
        record,
        checked_inputs=[str(value.name) for value in graph.inputs if value in checked],
        tables=tables,
        table_files=table_files.write_all(taken, folder, advance),
    )


def is_native(node: ir.Node) -> bool:
    """The dialect nodes that stay. For the rest, ONNX Runtime's own kernels are as fast, or ours lack fp8."""
    return (
        embedding_bag.matches(node)
        or paged_attention.matches(node)
        or packed_attention.matches(node)
        or distinct_rows.matches(node)
        or (experts.matches(node) and "fp8" not in (each.format for each in experts.read(node).stacks))
        or route.matches(node)
        or collectives.matches(node)
        or adapted.matches(node)
        or (linear.matches(node) and linear.read(node).format not in ("fp32", "fp8"))
    )
