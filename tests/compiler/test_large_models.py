"""A single tensor over 2 GiB goes through every pass, in less than twice its size."""

import os
import shutil

import numpy as np
import onnx
import pytest

import tensorsmith
from tests.onnx_files import normal, parse
from tests.sources import write_model
from tests.towers import python, write_recipe

pytestmark = [pytest.mark.slow, pytest.mark.heavy]

COMPILE = """
import sys, tensorsmith
from tensorsmith.runtime.timing import peak_memory
tensorsmith.compile(sys.argv[1], sys.argv[2])
print(peak_memory())
"""


@pytest.fixture
def folder(tmp_path):
    yield tmp_path
    shutil.rmtree(tmp_path)


def compile_within(folder, weight_bytes):
    assert weight_bytes > 2**31
    done = python(
        COMPILE,
        folder / "recipe.yaml",
        folder / "out",
        env=os.environ | {"TENSORSMITH_CACHE": str(folder / "c")},
    )
    assert done.returncode == 0, done.stderr
    assert int(done.stdout) < 2 * weight_bytes
    return folder / "out"


def test_a_torch_table(folder):
    rows = 2_200_000
    init = f"""
        table = (torch.arange({rows}) % 977)[:, None] + torch.arange(256.0) / 4
        self.bag = nn.EmbeddingBag.from_pretrained(table, mode="mean")
    """
    passes = {"quantize_tables": {"default": "int8"}}
    write_model(folder, {"ids": ["int64", "batch", "items"]}, init, "return self.bag(ids)", passes=passes)
    found = tensorsmith.load(compile_within(folder, rows * 1024)).run({"ids": [[rows - 1, 5]]})["output"]
    np.testing.assert_allclose(found[0], ((rows - 1) % 977 + 5) / 2 + np.arange(256) / 4, atol=0.15)


@pytest.mark.parametrize("passes", [{}, {"quantize": {"weights": "int8"}}])
def test_an_onnx_matrix_in_a_subfolder(folder, passes):
    height, width = 16_500, 33_000
    (folder / "data").mkdir()
    matrix = np.memmap(folder / "data/w.bin", np.float32, "w+", shape=(height, width))
    matrix[0], matrix[-1] = normal(width), normal(width, 1)[:, 0]
    matrix.flush()
    model = parse(
        f"g (float[batch, {height}] x) => (float[batch, {width}] y) {{ h = MatMul(x, w) y = Relu(h) }}"
    )
    weight = model.graph.initializer.add(name="w", data_type=onnx.TensorProto.FLOAT, dims=[height, width])
    weight.data_location = onnx.TensorProto.EXTERNAL
    weight.external_data.add(key="location", value="data/w.bin")
    write_recipe(folder, model, passes=passes, axes={"batch": {"opt": 2, "max": 3}})
    x = normal(1, height)
    found = tensorsmith.load(compile_within(folder, matrix.nbytes)).run({"x": x})["y"][0]
    np.testing.assert_allclose(
        found, np.maximum(x[0, 0] * matrix[0] + x[0, -1] * matrix[-1], 0), atol=0.15 if passes else 1e-5
    )
