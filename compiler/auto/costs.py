"""Times each option of a layer or table with the `cpu` target's own kernels, at the size of its real work.

A time is one thread's CPU time, and the least of several rounds in which all options take turns. Other processes
therefore hardly move it.
"""

from __future__ import annotations

import tempfile
import time
from collections.abc import Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass
from pathlib import Path
from typing import cast

import numpy as np
import onnx_ir as ir

from tensorsmith import dialect
from tensorsmith.dialect import embedding_bag, linear
from tensorsmith.dialect.table_formats import TableFormat, row_bytes
from tensorsmith.graph.builder import Builder
from tensorsmith.passes.quantize.choices import Choice
from tensorsmith.progress import ignore
from tensorsmith.runtime.executors.cpu import CpuExecutor
from tensorsmith.signature import Array, Batch
from tensorsmith.targets import BUILDERS

ROUNDS = 11
MOST_WEIGHTS = 1 << 23
"""In one timed graph. A larger layer or table is timed in part."""
MOST_PRODUCTS = 1 << 28
MOST_COPIES = 12
MOST_ROWS = 256
MOST_IDS = 1 << 15
CODES = {"fp32": np.float32, "fp16": np.float16, "int8": np.int8, "int4": np.uint8, "fp8": np.uint8}


@dataclass(frozen=True)
class Product:
    rows: int
    inputs: int
    outputs: int
    activation: linear.Activation
    cached: bool
    """Whether the whole model is small enough to stay in the CPU's caches between calls."""


@dataclass(frozen=True)
class Lookups:
    ids: int
    bags: int
    rows: int
    dim: int


def time_product(work: Product, choices: Sequence[Choice], like: ir.Model, scratch: Path) -> list[float]:
    """Milliseconds for each of `choices`. Copies of the layer share a call, whose own cost then hardly counts."""
    rows = max(1, min(work.rows, MOST_ROWS))
    outputs = min(work.outputs, max(2, MOST_WEIGHTS // work.inputs // 2 * 2))
    size = outputs * work.inputs
    copies = max(1, min(MOST_COPIES, MOST_WEIGHTS // size, MOST_PRODUCTS // (size * rows)))

    def graph(choice: Choice) -> ir.Model:
        x = ir.val("x", ir.DataType.FLOAT, ir.Shape(["rows", work.inputs]))
        build = Builder(ir.Graph([x], [], nodes=[], name="product"))
        width = -(-work.inputs // 2) if choice.format == "int4" else work.inputs
        codes = ir.Tensor(np.ones((outputs, width), CODES[choice.format]))
        blocks = -(-work.inputs // choice.block_size) if choice.block_size else 0
        scales = ir.Tensor(np.full((outputs, blocks), 0.01, np.float16))
        for copy in range(copies):
            layer = linear.Linear(
                x,
                build.weight("weight", codes),
                (linear.Part(str(copy), outputs),),
                work.inputs,
                # Layers that differ in nothing would be computed once.
                bias=build.constant(np.full(outputs, copy), np.float32),
                activation=work.activation,
                format=choice.format,
                scales=build.weight("scales", scales) if blocks else None,
                block_size=choice.block_size,
                input_precision=choice.input_precision,
            )
            build.graph.outputs.append(linear.write(build, layer))
        return _as_model(build.graph, like)

    batch = {"x": np.random.default_rng(0).standard_normal((rows, work.inputs), np.float32)}
    times = _race(list(map(graph, choices)), [batch] * ROUNDS, scratch, warm=work.cached)
    return [each * (work.rows / rows) * (work.outputs / outputs) / copies for each in times]


def time_lookups(work: Lookups, formats: Sequence[str], like: ir.Model, scratch: Path) -> list[float]:
    """Milliseconds for each of `formats`, on ids that are new in each round."""
    rows, length = min(work.rows, max(1, MOST_WEIGHTS // work.dim)), max(1, work.ids // max(1, work.bags))
    bags = max(1, MOST_IDS // length // max(1, work.dim // 64))

    def graph(format: TableFormat) -> ir.Model:
        ids = ir.val("ids", ir.DataType.INT64, ir.Shape(["bags", length]))
        build = Builder(ir.Graph([ids], [], nodes=[], name="lookups"))
        stored: Array = np.zeros((rows, row_bytes(format, work.dim)), np.uint8)
        table = build.weight("table", ir.Tensor(stored.view(CODES[format]) if "fp" in format else stored))
        lookup = embedding_bag.Lookup("table", table, ids, work.dim, format, "sum")
        build.graph.outputs.extend(embedding_bag.write(build, [lookup]))
        return _as_model(build.graph, like)

    random = np.random.default_rng(0)
    batches = [{"ids": random.integers(0, rows, (bags, length))} for _ in range(ROUNDS)]
    times = _race([graph(cast(TableFormat, each)) for each in formats], batches, scratch, warm=False)
    return [each * work.ids / (bags * length) for each in times]


def _as_model(graph: ir.Graph, like: ir.Model) -> ir.Model:
    graph.opset_imports.update({"": like.opset_imports[""], dialect.DOMAIN: dialect.VERSION})
    return ir.Model(graph, ir_version=like.ir_version)


def _race(models: Sequence[ir.Model], batches: Sequence[Batch], scratch: Path, *, warm: bool) -> list[float]:
    """Unless `warm`, the others' turns push a graph's weights out of the caches, as the rest of a model would."""
    with tempfile.TemporaryDirectory(dir=scratch) as name, ExitStack() as stack:
        records = [BUILDERS["cpu"](each, Path(name, str(n)), ignore) for n, each in enumerate(models)]
        engines = [stack.enter_context(closing(CpuExecutor(Path(name), each, 1))) for each in records]
        least = [float("inf")] * len(engines)
        for batch in batches:
            for number, engine in enumerate(engines):
                if warm:
                    engine.run(batch)
                started = time.thread_time()
                engine.run(batch)
                least[number] = min(least[number], 1000 * (time.thread_time() - started))
    return least
