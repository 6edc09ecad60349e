"""Runs a graph from the middle of the pipeline, by building a throwaway CPU engine from it."""

from __future__ import annotations

import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path

import onnx_ir as ir

from tensorsmith.artifact.manifest import TargetRecord
from tensorsmith.compiler.out_of_core.feeding import without_large_tables
from tensorsmith.decoder import BLOCK_TABLES, DecoderRecord
from tensorsmith.passes.page_kv import PageKV
from tensorsmith.progress import ignore
from tensorsmith.runtime.adapters import Store
from tensorsmith.runtime.decoding import Decoder
from tensorsmith.runtime.executors.cpu import CpuExecutor
from tensorsmith.runtime.threads import usable_cpus
from tensorsmith.signature import Batch
from tensorsmith.targets import BUILDERS


class _Fed(CpuExecutor):
    """Adds `more` inputs to each batch."""

    def __init__(self, folder: Path, record: TargetRecord, more: Callable[[Batch], Batch]) -> None:
        super().__init__(folder, record, usable_cpus())
        self._more = more

    def run(self, batch: Batch) -> Batch:
        return super().run({**batch, **self._more(batch)})


@contextmanager
def trial_engine(model: ir.Model, scratch: Path, target: str = "cpu") -> Iterator[CpuExecutor]:
    """Large tables are read where they are, but for a decoder's step, whose inputs are bound."""
    paged = any(value.name == BLOCK_TABLES for value in model.graph.inputs)
    feeding = None if paged else without_large_tables(model)
    with tempfile.TemporaryDirectory(dir=scratch) as name, ExitStack() as stack:
        record = BUILDERS[target](feeding.graph if feeding else model, Path(name) / target, ignore)
        if feeding:
            ids = stack.enter_context(trial_engine(feeding.ids, scratch, target))
            yield stack.enter_context(closing(_Fed(Path(name), record, partial(feeding.rows, ids.run))))
        else:
            yield stack.enter_context(closing(CpuExecutor(Path(name), record, usable_cpus())))


@contextmanager
def trial_decoder(
    model: ir.Model, record: DecoderRecord, scratch: Path, target: str = "cpu", adapters: Store | None = None
) -> Iterator[Decoder]:
    """A graph without a pool gets one in float32, which holds a whole context."""
    if all(value.name != BLOCK_TABLES for value in model.graph.inputs):
        paging = PageKV("fp32", context=record.context)
        model = paging(model).model
        blocks = max(paging.pool.blocks, -(-record.longest // paging.pool.block_size))
        record = replace(record, pool=replace(paging.pool, blocks=blocks))
    with (
        trial_engine(model, scratch, target) as executor,
        closing(Decoder(executor, record, {}, adapters)) as decoder,
    ):
        yield decoder
