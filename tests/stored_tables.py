"""Tables of random rows in any format and layout, and executors that read them from table files."""

import numpy as np
import onnx_ir as ir

from tensorsmith.dialect import embedding_bag
from tensorsmith.dialect.embedding_bag import Lookup
from tensorsmith.dialect.table_formats import ROW_FORMATS, row_bytes, row_layout
from tensorsmith.dialect.table_layout import Layout, PlacedTensor
from tensorsmith.runtime.executors.cpu import CpuExecutor
from tensorsmith.targets import cpu
from tests.graphs import Sketch


def random_table(rng, format, dim, rows):
    if format in ("fp32", "fp16"):
        return rng.normal(size=(rows, dim)).astype(np.float32 if format == "fp32" else np.float16)
    if format == "by_use":
        table = np.zeros((rows, 1 + max(row_bytes(each, dim) for each in ROW_FORMATS)), np.uint8)
        table[:, 0] = rng.choice(len(ROW_FORMATS), rows, p=[0.1, 0.1, 0.1, 0.1, 0.5, 0.1])
        for tag, each in enumerate(ROW_FORMATS):
            own = table[:, 0] == tag
            table[own, 1 : 1 + row_bytes(each, dim)] = random_table(rng, each, dim, own.sum()).view(np.uint8)
        return table
    layout = row_layout(format, dim)
    table = rng.integers(0, 256, (rows, layout.itemsize), np.uint8)
    fields = table.view(layout)
    for name in layout.names:
        if name != "codes":
            fields[name] = rng.normal(size=fields[name].shape) * (0.01 if name == "scale" else 1)
    return table


def shuffled(rows, ordered, **fields):
    """A layout that puts `ordered` random rows first."""
    return Layout(np.random.default_rng(5).permutation(rows)[:ordered], **fields)


def add_table(g, name, array, layout):
    tensor = ir.Tensor(array)
    return g.weight(name, tensor if layout is None else PlacedTensor(tensor, layout))


def add_inputs(g, feeds):
    """Of `feeds`, only the names, types and ranks count."""
    return {
        name: g.input(name, [f"{name}{axis}" for axis in range(array.ndim)], array.dtype)
        for name, array in feeds.items()
    }


def finish(g, lookups):
    return g.finish(**{f"y{i}": y for i, y in enumerate(embedding_bag.write(g, lookups))})


def one_table(array, layout, **fields):
    """`y0` is the fp32 table `t`, looked up by the list `ids`."""
    g = Sketch()
    table, ids = add_table(g, "t", array, layout), g.input("ids", ["n"], np.int64)
    return finish(g, [Lookup("t", table, ids, array.shape[1], source="ids", **fields)])


def build(model, folder):
    folder.mkdir(exist_ok=True)
    return cpu.build(model, folder / "cpu", lambda _: None)


def open_model(model, folder, threads=1):
    return CpuExecutor(folder, build(model, folder), threads)
