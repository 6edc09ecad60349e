"""Runs the float32 graph on a little data, to find the modules whose activations do not suit float16."""

from __future__ import annotations

import math
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import onnx_ir as ir
import onnxruntime

from tensorsmith.artifact.manifest import TargetRecord
from tensorsmith.compiler.out_of_core.feeding import without_large_tables
from tensorsmith.compiler.ranges.probes import PEAKS, Probe, add_probes
from tensorsmith.compiler.trial import trial_engine
from tensorsmith.compiler.validation.exam import Exam
from tensorsmith.dialect.standard import DEFINITIONS
from tensorsmith.errors import InputError, RunError
from tensorsmith.graph.builder import MODULE
from tensorsmith.graph.files import weight_bytes
from tensorsmith.progress import Progress, ignore
from tensorsmith.runtime.adapters import Packed
from tensorsmith.runtime.executors.cpu import CpuExecutor
from tensorsmith.runtime.threads import usable_cpus
from tensorsmith.signature import Array, Batch
from tensorsmith.targets import onnx_file
from tensorsmith.targets.gpu.attention import write_out
from tensorsmith.targets.gpu.half.fitting import LARGEST, LAST_EXACT_INTEGER, SMALLEST_NORMAL
from tensorsmith.targets.gpu.lowering import lower_with, rewrite
from tensorsmith.targets.gpu.order import Order, WideModule

HEADROOM = 4
"""Other inputs may give activations this many times larger, or smaller, than those that were measured."""
ADAPTER_BATCHES = 2
SMALL_MODEL_BYTES = 32 << 20
"""Up to this size, a model is measured on all of the validation data."""


def with_ranges(
    orders: Mapping[str, Order],
    model: ir.Model,
    exam: Exam[object],
    artifact: Path,
    scratch: Path,
    progress: Progress,
) -> dict[str, Order]:
    """Each order for fp16 gains its `wide`. In `model`, such a node with no module gets a name to stand for one."""
    order = next((each for each in orders.values() if each.compute == "fp16"), None)
    if order is None:
        return dict(orders)
    with progress.stage("Measure the activations for fp16"):
        labelled = model.clone()
        for number, node in enumerate(labelled.graph):
            if not node.metadata_props.get(MODULE):
                node.metadata_props[MODULE] = node.name or f"{node.op_type} {number}"
        wide = _judge(*_measure(labelled, order, exam, artifact, scratch))
    modules = {each.module for each in wide}
    for node, twin in zip(model.graph, labelled.graph, strict=True):
        if twin.metadata_props[MODULE] in modules:
            node.metadata_props[MODULE] = twin.metadata_props[MODULE]
    return {
        name: replace(each, wide=wide) if each.compute == "fp16" else each for name, each in orders.items()
    }


def _measure(
    model: ir.Model, order: Order, exam: Exam[object], artifact: Path, scratch: Path
) -> tuple[list[Probe], Array]:
    # A decoder's inputs are bound, so nothing can be fed beside them.
    feeding = None if order.decoder else without_large_tables(model)
    model = lower_with(feeding.graph if feeding else model, DEFINITIONS)
    # Its scores are hidden in the operator, and a kernel may hold them in float16.
    rewrite(model, lambda node: write_out if node.op_type == "Attention" else None)
    probes = add_probes(model, [spec.name for spec in order.signature.inputs])
    if not probes:
        return [], np.zeros(0)
    batches = exam.stressing_batches(thorough=weight_bytes(model) <= SMALL_MODEL_BYTES)
    record = order.adapters
    packed = (
        {name: Packed.open(artifact / file, record) for name, file in record.files.items()} if record else {}
    )
    with tempfile.TemporaryDirectory(dir=scratch) as name, ExitStack() as stack:
        target = onnx_file.write(model, Path(name) / "ranges", ignore)
        rows = None
        if feeding:
            rows = partial(feeding.rows, stack.enter_context(trial_engine(feeding.ids, scratch)).run)
        with (
            closing(_Watcher(Path(name), target, len(probes), rows)) as watcher,
            exam.running_on(watcher, record, packed) as runner,
        ):
            for batch, adapter in _runs(batches, list(packed)):
                # Validation meets the same failure, and explains it.
                with suppress(InputError, RunError):
                    runner(batch, adapter)
            return probes, watcher.peaks


def _runs(batches: Sequence[Batch], adapters: Sequence[str]) -> Iterator[tuple[Batch, str | None]]:
    yield from ((batch, None) for batch in batches)
    yield from ((batch, name) for name in adapters for batch in batches[:ADAPTER_BATCHES])


def _judge(probes: Sequence[Probe], peaks: Array) -> tuple[WideModule, ...]:
    found: dict[tuple[str, bool], float] = {}
    for probe, peak in reversed(list(zip(probes, peaks.tolist(), strict=True))):
        # Raw features may be years or counts, whose last digits matter.
        large = peak > (LAST_EXACT_INTEGER if probe.raw and probe.product else LARGEST / HEADROOM)
        # In a subgraph, a small product is an adapter's or one expert's part of a larger sum.
        small = probe.product and not probe.inner and 0 < peak < SMALLEST_NORMAL * HEADROOM
        # An infinity that is no product's operand is a mask, and is the same in float16.
        if small or (large and (probe.product or math.isfinite(peak))):
            found[probe.module, probe.product] = max(peak, found.get((probe.module, probe.product), 0))
    return tuple(
        WideModule(module, peak, products)
        for (module, products), peak in found.items()
        if products or (module, True) not in found
    )


class _Watcher(CpuExecutor):
    """Keeps the largest of each probe, over runs that come one at a time."""

    def __init__(
        self, folder: Path, target: TargetRecord, count: int, rows: Callable[[Batch], Batch] | None
    ) -> None:
        """`rows` gives those of the large tables, which the graph does not hold."""
        super().__init__(folder, target, usable_cpus())
        self._rows = rows
        self.peaks = np.zeros(count, np.float32)

    def run(self, batch: Batch) -> Batch:
        outputs = super().run(batch | self._rows(batch) if self._rows else batch)
        self.peaks = np.fmax(self.peaks, outputs.pop(PEAKS))
        return outputs

    def run_bound(self, binding: onnxruntime.IOBinding) -> None:
        found = np.zeros_like(self.peaks)
        binding.bind_output(PEAKS, "cpu", 0, np.float32, found.shape, found.ctypes.data)
        super().run_bound(binding)
        self.peaks = np.fmax(self.peaks, found)
