"""Chooses Triton's backend for a target: one of its own if that gives our runtime's answers, else Python's."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import onnx_ir as ir

from tensorsmith.artifact.manifest import Manifest, TargetRecord
from tensorsmith.dialect import DOMAIN, LOOKUP_NODE
from tensorsmith.errors import ArtifactError, InputError
from tensorsmith.gpu import FULL, GpuRecord
from tensorsmith.serving.shipping.rows import rows_come_first
from tensorsmith.signature import Signature

PYTHON, ONNX_RUNTIME, TENSORRT = "python", "onnxruntime", "tensorrt"

INTEGER_OPERATORS = frozenset(
    {
        *("QuantizeLinear", "DequantizeLinear", "DynamicQuantizeLinear"),
        *("MatMulInteger", "ConvInteger", "QLinearMatMul", "QLinearConv"),
    }
)


@dataclass(frozen=True)
class Backend:
    name: str
    reason: str
    """It reads well after "since"."""
    unguarded: tuple[str, ...] = ()
    """What our runtime would have seen to, where the operator asked for a backend that does not."""


def choose_backend(folder: Path, manifest: Manifest, target: str, wanted: str | None = None) -> Backend:
    """Naming one of Triton's own backends waives our guards, but nothing that the engine cannot run without."""
    record = manifest.targets[target]
    native = TENSORRT if target == "tensorrt" else ONNX_RUNTIME
    if wanted not in (None, PYTHON, native):
        raise InputError(f"the {target} target runs on the {native} or {PYTHON} backend, not on {wanted!r}")
    if native == TENSORRT and not all(each.gpu and each.gpu.plans for each in record.graphs()):
        raise ArtifactError(
            f"the tensorrt target of {folder} has no plan yet. Run `tensorsmith build` on it, and ship it then"
        )
    if wanted == PYTHON:
        return Backend(PYTHON, "it was asked for")
    needs, guards = list(_needs(manifest, record)), []
    if not needs:
        graph = ir.load(folder / record.model).graph
        needs = list(_needs_of_graph(graph, manifest.signature))
        guards = list(_guards(graph, manifest.signature, record, native))
    if wanted and needs:
        raise InputError(
            f"Triton's {wanted} backend cannot run this engine, since {needs[0]}. Leave out --backend"
        )
    if wanted:
        return Backend(native, "it was asked for", tuple(guards))
    if needs or guards:
        return Backend(PYTHON, "; and ".join(needs or guards))
    return Backend(native, "the engine needs nothing of tensorsmith's")


def _needs(manifest: Manifest, record: TargetRecord) -> Iterator[str]:
    if manifest.decoder:
        yield "a decoder needs tensorsmith's scheduler and sampling"
    if manifest.adapters:
        yield "the adapters' store is tensorsmith's"
    if record.split:
        yield "tensorsmith starts the ranks of a split"
        return
    if record.table_files:
        yield "tensorsmith reads the tables from their own files"
    if record.host:
        yield "tensorsmith looks up tables on the host for the GPU"
    if DOMAIN in record.needs:
        yield "the graph uses tensorsmith's native kernels"
    if not record.fold_constants:
        yield "the graph must load without constant folding"
    if record.gpu:
        yield from _needs_of_plans(manifest.signature, record.gpu)


def _needs_of_plans(signature: Signature, gpu: GpuRecord) -> Iterator[str]:
    if not gpu.plans:
        return
    if others := {plan.flavour for plan in gpu.plans} - {FULL}:
        yield f"Triton's TensorRT backend cannot load a plan of {min(others)}"
    if len({plan.version for plan in gpu.plans}) > 1:
        yield "the plans are from several versions of TensorRT"
    if gpu.unread:
        yield f"a plan lacks the input {gpu.unread[0]!r}, which the model never reads"
    for spec in (*signature.inputs, *signature.outputs):
        if spec.dtype == "float64":
            yield f"a plan holds {spec.name!r} as float32"
        elif not spec.shape:
            yield f"Triton's TensorRT backend takes no scalar such as {spec.name!r}"


def _needs_of_graph(graph: ir.Graph, signature: Signature) -> Iterator[str]:
    for specs, values in ((signature.inputs, graph.inputs), (signature.outputs, graph.outputs)):
        declared = {spec.name: spec.dtype for spec in specs}
        found = {
            str(value.name): value.dtype and value.dtype.numpy().name
            for value in values
            if not value.is_initializer() or value.name in declared
        }
        if differing := [name for name in declared | found if declared.get(name) != found.get(name)]:
            yield f"tensorsmith supplies or converts the graph's {differing[0]!r}"


def _guards(graph: ir.Graph, signature: Signature, record: TargetRecord, backend: str) -> Iterator[str]:
    ids = [spec.name for spec in signature.inputs if spec.smallest_table is not None]
    if record.gpu and (ids or record.gpu.id_checks):
        yield "a GPU answers an id outside its table with no error"
    elif ids and any(map(_wraps, graph.all_nodes())):
        yield "ONNX Runtime counts a negative id from the end of its table"
    if offsets := [spec.offsets for spec in signature.inputs if spec.offsets]:
        yield f"the graph does not check {offsets[0]!r}, which cuts the bags"
    # TensorRT refuses sizes outside its profile, and named axes that differ.
    if backend == TENSORRT:
        return
    for name, axis in signature.axes.items():
        if axis.lowest or axis.highest is not None:
            yield f"the graph holds only for some sizes of the axis {name!r}"
    uses = Counter(axis for spec in signature.inputs for axis in spec.shape if isinstance(axis, str))
    for name, count in uses.items():
        if count > 1 and not (name == signature.batch_name() and rows_come_first(signature)):
            yield f"nothing else checks that the inputs agree on the axis {name!r}"
    if not record.gpu and any(node.op_type in INTEGER_OPERATORS for node in graph.all_nodes()):
        yield "ONNX Runtime's default settings round and saturate a quantized graph in ways that were not validated"


def _wraps(node: ir.Node) -> bool:
    """A lookup of ours moves a negative id out of range first."""
    if node.op_type != "Gather" or str(node.name).startswith(LOOKUP_NODE):
        return False
    return [each is not None and each.const_value is not None for each in node.inputs] == [True, False]
