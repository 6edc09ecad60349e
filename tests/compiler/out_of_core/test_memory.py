"""A compile's peak memory does not follow the size of its tables, and rows at their far end are right."""

import json
import os
import shutil
import struct
import subprocess
import sys

import numpy as np
import onnx
import pytest

import tensorsmith
from benchmarks.tables.large_model import make_model, traffic
from tests.onnx_files import parse
from tests.sources import write_model
from tests.towers import python, write_recipe

pytestmark = pytest.mark.slow
heavy = pytest.mark.heavy

MIB = 2**20
GROWTH = """
import importlib, sys
from pathlib import Path
from tensorsmith.compiler.pipeline import compile_recipe
from tensorsmith.compiler.validation.again import validate_again
from tensorsmith.errors import GateError
from tensorsmith.progress import Progress
from tensorsmith.runtime.timing import peak_memory

recipe = Path(sys.argv[1])
if "torch" in recipe.read_text():
    importlib.import_module("tensorsmith.compiler.export.tracing")
before = peak_memory()
try:
    compile_recipe(recipe, recipe.with_name("out"), Progress())
except GateError as error:
    print(error, file=sys.stderr)
if (data := recipe.with_name("again.npz")).exists():
    _, found = validate_again(recipe.with_name("out"), data, None, None, Progress())
    assert {each["status"] for each in found["targets"].values()} == {"passed"}
print(peak_memory() - before)
"""
AXES = {"batch": {"opt": 256, "max": 1024}}


@pytest.fixture
def folder(tmp_path):
    yield tmp_path
    shutil.rmtree(tmp_path)


def compile_within(folder, most=400 * MIB):
    """Returns what it said."""
    done = python(GROWTH, folder / "recipe.yaml", env=os.environ | {"TENSORSMITH_CACHE": str(folder / "c")})
    assert done.returncode == 0, done.stderr
    assert int(done.stdout) < most
    assert sum(path.stat().st_size for path in (folder / "c").rglob("*")) < MIB
    return done.stderr


def write_sparse(path, header, rows, dim, dtype):
    """Zeros but for a few rows, of which it returns the ids and values."""
    ids = np.array([1, rows // 2 + 3, rows - 1])
    values = (np.arange(1, 3 * dim + 1).reshape(3, dim) / 8).astype(dtype)
    with path.open("wb") as file:
        file.write(header)
        for row, value in zip(ids.tolist(), values, strict=True):
            file.seek(len(header) + row * value.nbytes)
            file.write(value.tobytes())
    return ids, values.astype(np.float32)


def torch_table(folder, rows, dim, dtype="float32", **recipe):
    init = f"self.bag = nn.EmbeddingBag({rows}, {dim}, mode='sum')\nnn.init.uniform_(self.bag.weight)"
    inputs = {"ids": ["int64", "batch", "items"]}
    write_model(folder, inputs, init, "return self.bag(ids)", weights="w.safetensors", axes=AXES, **recipe)
    size = np.dtype(dtype).itemsize
    entry = {"dtype": f"F{8 * size}", "shape": [rows, dim], "data_offsets": [0, rows * dim * size]}
    header = json.dumps({"bag.weight": entry}).ljust(120).encode()
    return write_sparse(folder / "w.safetensors", struct.pack("<Q", len(header)) + header, rows, dim, dtype)


def onnx_table(folder, rows, dim, **recipe):
    model = parse(f"""g (int64[batch, items] ids) => (float[batch, {dim}] output) {{
        rows = Gather(table, ids) axis = Constant<value = int64[1] {{1}}>()
        output = ReduceSum<keepdims = 0>(rows, axis)
    }}""")
    weight = model.graph.initializer.add(name="table", data_type=onnx.TensorProto.FLOAT, dims=[rows, dim])
    weight.data_location = onnx.TensorProto.EXTERNAL
    weight.external_data.add(key="location", value="table.bin")
    write_recipe(folder, model, axes=AXES, **recipe)
    return write_sparse(folder / "table.bin", b"", rows, dim, np.float32)


def assert_rows(folder, ids, values, target=None, atol=0):
    with tensorsmith.load(folder / "out", target) as engine:
        np.testing.assert_allclose(engine.run({"ids": ids[:, None]})["output"], values, rtol=0, atol=atol)


def write_logs(folder, rows, *names):
    for name in names:
        np.savez(folder / name, ids=np.random.default_rng(0).integers(0, rows, (3000, 7)))


def test_a_torch_table_is_never_whole(folder):
    ids, values = torch_table(folder, 4_200_001, 48)
    compile_within(folder, 450 * MIB)
    assert_rows(folder, ids, values)


@heavy
@pytest.mark.parametrize("write", [torch_table, onnx_table])
@pytest.mark.parametrize(
    "passes",
    [
        {},
        {"quantize_tables": {"default": "fp16"}},
        {"place_tables": {"access_log": "log.npz"}},
        {"place_tables": {"access_log": "log.npz", "memory": "32MiB"}},
    ],
)
def test_every_stage_and_target(folder, write, passes):
    rows = 3_000_017
    ids, values = write(folder, rows, 65, passes=passes, targets=["cpu", "onnx"])
    write_logs(folder, rows, "log.npz", "again.npz")
    compile_within(folder)
    for target in ("cpu", "onnx"):
        assert_rows(folder, ids, values, target)


@heavy
@pytest.mark.parametrize("weights", [None, "w.pt"])
def test_tables_whose_initial_values_count_and_blame(folder, weights):
    init = """
        self.first = nn.Embedding(2_000_003, 64, padding_idx=0)
        self.second = nn.Parameter(torch.randn(2_000_003, 64) * 0.001)
        self.register_buffer("noise", torch.rand(64), persistent=False)
    """
    forward = "return (self.first(ids) + F.embedding(ids, self.second)) * self.noise"
    recipe = {"passes": {"quantize_tables": {"default": "fp16"}}, "validate": {"max_abs_error": 1e-5}}
    write_model(folder, {"ids": ["int64", "batch"]}, init, forward, weights=weights, **recipe)
    if weights:
        assert not python(
            "import model, torch; torch.save(model.build().state_dict(), 'w.pt')", cwd=folder
        ).stderr
    assert "in the table 'first'" in compile_within(folder)


@heavy
@pytest.mark.parametrize("passes", [{}, {"place_tables": {"memory": "32MiB"}}])
def test_a_table_over_4_gib(folder, passes):
    ids, values = onnx_table(folder, 4_300_003, 256, passes=passes)
    compile_within(folder)
    assert_rows(folder, ids, values)


@heavy
def test_more_rows_than_32_bits_count(folder):
    passes = {"quantize_tables": {"default": "fp16"}, "place_tables": {"memory": "32MiB"}}
    ids, values = torch_table(folder, 2**31 + 1001, 1, "float16", passes=passes)
    compile_within(folder)
    assert_rows(folder, ids, values)


@heavy
def test_the_recipe(folder):
    recipe = make_model(folder, "192MiB")
    subprocess.run(
        [sys.executable, "-m", "tensorsmith", "compile", recipe, "--out", folder / "out"], check=True
    )
    with tensorsmith.load(folder / "out") as engine:
        engine.run(traffic(folder).batch(500))
        history = engine.stats()["tables"]["history"]
    assert history["hits"] > 5 * history["misses"] > 0
