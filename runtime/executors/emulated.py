"""Runs the graph that a GPU target keeps on the CPU, in the graph's own precisions.

ONNX Runtime's CPU provider has few float16 kernels. Left alone, it runs a chain of such nodes in float32 and
never rounds between them, which hides all overflow. Here each node reads float16, computes in float32, as a GPU's
kernel does, and writes float16.
"""

from __future__ import annotations

import tempfile
from dataclasses import replace
from pathlib import Path
from typing import Any, NoReturn

import numpy as np
import onnx_ir as ir

from tensorsmith.artifact.manifest import TargetRecord
from tensorsmith.decoder import PoolRecord
from tensorsmith.errors import RunError
from tensorsmith.graph import files
from tensorsmith.graph.builder import Builder, replace_node
from tensorsmith.graph.checking import prune
from tensorsmith.graph.element_types import FLOAT, HALF, bodies, element_type, infer_types, retype
from tensorsmith.graph.tensors import RowTensor, dims, read_rows
from tensorsmith.runtime.adapters.slots import Slots
from tensorsmith.runtime.executors.base import Executor
from tensorsmith.runtime.executors.cpu import CpuExecutor
from tensorsmith.runtime.executors.hosted import NO_STEPS, Hosted, Lookups
from tensorsmith.runtime.executors.joined import join_kept
from tensorsmith.runtime.tables.totals import add_tables
from tensorsmith.signature import Array, Batch
from tensorsmith.split import SplitRecord

COPIES = (
    *("Cast", "Constant", "ConstantOfShape", "Shape", "Size", "Identity"),
    *("Reshape", "Flatten", "Squeeze", "Unsqueeze", "Transpose", "Concat", "Split", "Slice", "Expand"),
    *("Gather", "GatherND", "GatherElements", "ScatterND", "ScatterElements", "TensorScatter"),
)
"""They round nothing and run on float16 as it is, so a table or a pool is never widened whole."""


def open_emulated(folder: Path, target: TargetRecord, threads: int, scratch: Path | None = None) -> Executor:
    """`scratch` holds a copy of the graph while it loads."""
    if target.split and target.hosts():
        return _HostedLegs(folder, target, target.split, threads, scratch)
    device = _open_kept(folder, target, threads, scratch)
    return Hosted(device, folder, target.host, threads) if target.host else device


def _open_kept(folder: Path, target: TargetRecord, threads: int, scratch: Path | None) -> CpuExecutor:
    model = (
        join_kept(folder, target.split, target.shards) if target.split else files.load(folder / target.model)
    )
    decode_blocked_products(model)
    round_explicitly(model)
    try:
        with tempfile.TemporaryDirectory(
            prefix="tensorsmith-", dir=scratch, ignore_cleanup_errors=True
        ) as name:
            copy = Path(name, target.model)
            copy.parent.mkdir(parents=True)
            files.save(model, copy)
            folds = all(each.fold_constants for each in target.graphs())
            opener = _JoinedExecutor if target.split else CpuExecutor
            return opener(Path(name), replace(target, tables=[], fold_constants=folds), threads)
    except OSError as error:
        raise RunError(
            f"cannot write a copy of {target.model}: {error.strerror}. Free some disk space"
        ) from error


class _JoinedExecutor(CpuExecutor):
    def run(self, batch: Batch) -> Batch:
        """An input that no shard reads is not among the graph's."""
        return super().run({each.name: batch[each.name] for each in self.session.get_inputs()})


class _HostedLegs:
    """The host's lookups may read what an earlier leg gives, so each leg is joined apart, and runs after its own."""

    def __init__(
        self, folder: Path, target: TargetRecord, split: SplitRecord, threads: int, scratch: Path | None
    ) -> None:
        self._legs: list[tuple[list[Lookups], CpuExecutor]] = []
        for number, leg in enumerate(split.legs):
            shards = target.shards[number * split.group : (number + 1) * split.group]
            alone = replace(target, split=replace(split, legs=[leg]), shards=shards)
            lookups = [Lookups(folder, each.host, threads) for each in shards if each.host]
            self._legs.append((lookups, _open_kept(folder, alone, threads, scratch)))

    def run(self, batch: Batch) -> Batch:
        given: Batch = {}
        for lookups, joined in self._legs:
            known = batch | given
            given = joined.run(
                known | {name: fed for each in lookups for name, fed in each.run(known).items()}
            )
        return given

    def share(self, slots: Slots) -> None:
        """The sessions read them in place."""

    def open_steps(self, pool: PoolRecord, vocabulary: int, slots: Slots | None) -> NoReturn:
        raise RunError(NO_STEPS)

    def stats(self) -> dict[str, Any]:
        hosts = (each.executor.stats() for lookups, _ in self._legs for each in lookups)
        return {"vector_path": None} | add_tables(hosts)

    def close(self) -> None:
        self._legs.clear()


def decode_blocked_products(model: ir.Model) -> None:
    """The CPU's `MatMulNBits` may decode its whole weight on every call, and never rounds it to float16."""
    build = Builder(model.graph)
    for node in tuple(model.graph):
        if node.op_type == "MatMulNBits" and len(node.inputs) == 3:
            codes, scales = (value.const_value if value else None for value in node.inputs[1:])
            if codes is not None and scales is not None and dims(scales) == dims(codes)[:2]:
                build.anchor = node
                weight = _decoded(
                    codes, scales, node.attributes["K"].as_int(), node.attributes.get_int("bits", 4)
                )
                matrix = build.Transpose(build.weight("decoded", weight))
                replace_node(node, [build.MatMul(node.inputs[0], matrix)])
    prune(model)


def _decoded(codes: ir.TensorProtocol, scales: ir.TensorProtocol, inputs: int, bits: int) -> RowTensor:
    """`codes` is `[outputs, blocks, bytes]`, filled from the lowest bits and offset by half the range."""

    def rows(start: int, stop: int) -> Array:
        packed = read_rows(codes, start, stop)
        apart = (packed[..., None] >> np.arange(0, 8, bits, dtype=np.uint8)) & ((1 << bits) - 1)
        signed = apart.reshape(*packed.shape[:2], -1).astype(np.float32) - (1 << (bits - 1))
        weights: Array = signed * read_rows(scales, start, stop)[..., None]
        return weights.reshape(stop - start, -1)[:, :inputs].astype(scales.dtype.numpy())

    return RowTensor(rows, scales.dtype, (dims(codes)[0], inputs))


def round_explicitly(model: ir.Model) -> None:
    """Leaves float16 in what is stored and copied, and in no node that computes."""
    infer_types(model)
    names = Builder(model.graph)
    widened: dict[tuple[ir.Graph | None, ir.Value], ir.Value] = {}

    def cast(value: ir.Value, result: ir.Value) -> ir.Node:
        return ir.node("Cast", [value], {"to": result.dtype}, outputs=[result], name=names.fresh("Round"))

    for node in tuple(model.graph.all_nodes()):
        if bodies(node) or _only_copies(node):
            continue
        for index, value in enumerate(node.inputs):
            if value is not None and element_type(value) == HALF:
                if (key := (node.graph, value)) not in widened:
                    widened[key] = ir.val(names.fresh("widened"), FLOAT, value.shape)
                    node.prepend(cast(value, widened[key]))
                node.replace_input_with(index, widened[key])
        for value in node.outputs:
            if element_type(value) == HALF:
                rounded = ir.val(value.name, HALF, value.shape)
                value.name = names.fresh("unrounded")
                value.replace_all_uses_with(rounded, replace_graph_outputs=True)
                retype(value, FLOAT)
                node.append(cast(value, rounded))
        for name in ("output_dtype", "dtype", "precision"):
            if node.attributes.get_int(name) == HALF:
                node.attributes[name] = ir.AttrInt64(name, FLOAT)


def _only_copies(node: ir.Node) -> bool:
    return (
        not node.domain
        and node.op_type in COPIES
        and node.attributes.get_string("reduction", "none") == "none"
    )
