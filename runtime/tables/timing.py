"""Measures whether a table's bags pool faster from whole rows or from interleaved blocks."""

from __future__ import annotations

import statistics
import time
from contextlib import ExitStack, closing
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import onnx_ir as ir

from tensorsmith.artifact.manifest import TargetRecord
from tensorsmith.artifact.table_file.writing import write
from tensorsmith.dialect import DOMAIN, OPSET, VERSION, embedding_bag
from tensorsmith.dialect.table_formats import TableFormat, row_bytes
from tensorsmith.dialect.table_layout import Layout, PlacedTensor
from tensorsmith.graph import files
from tensorsmith.graph.builder import Builder
from tensorsmith.graph.tensors import RowTensor
from tensorsmith.runtime.executors.cpu import CpuExecutor
from tensorsmith.signature import Array

MOST_BYTES = 96 << 20
"""Of each trial table. It is more than a CPU caches, and rows beyond it are folded back."""
BATCH_BAGS, REPEATS = 256, 7


def time_layouts(format: TableFormat, dim: int, positions: Array, offsets: Array) -> dict[str, float]:
    """Seconds of one thread to sum all the bags, for `rows` and for `interleaved`.

    `format` is one of `ROW_FORMATS`. `positions` are the bags' rows end to end, numbered as they are stored, and
    `offsets` says where each bag starts. No time depends on a row's values, so the trial tables hold zeros.
    """
    size = row_bytes(format, dim)
    rows = min(int(positions.max(initial=0)) + 1, max(1, MOST_BYTES // size))
    ids, bounds = positions.astype(np.int64) % rows, np.append(offsets, len(positions)).astype(np.int64)
    runs = [bounds[first : first + BATCH_BAGS + 1] for first in range(0, len(offsets), BATCH_BAGS)]
    batches = [{"ids": ids[run[0] : run[-1]], "offsets": run[:-1] - run[0]} for run in runs]
    zeros = RowTensor(
        lambda start, stop: np.zeros((stop - start, size), np.uint8), ir.DataType.UINT8, (rows, size)
    )

    with ExitStack() as stack:
        executors = {}
        for name in ("rows", "interleaved"):
            table = PlacedTensor(zeros, Layout(np.empty(0, np.int64), interleaved=name == "interleaved"))
            executors[name] = stack.enter_context(closing(_open(table, format, dim)))
        seconds: dict[str, list[float]] = {name: [] for name in executors}
        # In turns, so that whatever else the machine does falls on both alike.
        for _ in range(REPEATS):
            for name, executor in executors.items():
                start = time.thread_time()
                for batch in batches:
                    executor.run(batch)
                seconds[name].append(time.thread_time() - start)
    return {name: statistics.median(each) for name, each in seconds.items()}


def _open(table: PlacedTensor, format: TableFormat, dim: int) -> CpuExecutor:
    ids, offsets = (ir.val(name, ir.DataType.INT64, [name]) for name in ("ids", "offsets"))
    build = Builder(
        ir.Graph([ids, offsets], [], nodes=[], opset_imports={"": OPSET, DOMAIN: VERSION}, name="bags")
    )
    stand_in = build.constant(np.empty((0, 0)), np.uint8)
    lookup = embedding_bag.Lookup("trial", stand_in, ids, dim, format, "sum", offsets, stored=0)
    build.graph.outputs.extend(embedding_bag.write(build, [lookup]))
    with TemporaryDirectory() as name:
        folder = Path(name)
        files.save(ir.Model(build.graph, ir_version=11), folder / "model.onnx")
        record = write(table, format, dim, lookup.name, folder / "trial.table")
        return CpuExecutor(folder, TargetRecord("model.onnx", {DOMAIN: VERSION}, table_files=[record]), 1)
