"""A module's large tables stay in files, and its answers stay PyTorch's. Here every table counts as large."""

import runpy

import numpy as np
import pytest
import torch
from safetensors.torch import save_file

from tensorsmith.compiler import out_of_core
from tensorsmith.compiler.cache import cache_folder
from tensorsmith.compiler.export.tables import building
from tensorsmith.errors import ModelError
from tests.graphs import run_standard
from tests.sources import ids, open_folder, write_model

pytestmark = pytest.mark.slow

ROWS = 1009
INPUTS = {"ids": ["int64", "batch", "items"]}
INIT = f"""
    self.plain = nn.Embedding({ROWS}, 7, padding_idx=3)
    self.bag = nn.EmbeddingBag({ROWS}, 7, mode="mean", padding_idx=-2)
    self.bag.weight.data.uniform_(-2, 1)
    self.bare = nn.Parameter(torch.randn({ROWS}, 7) * 0.5)
    self.given = nn.Embedding.from_pretrained(nn.init.xavier_normal_(torch.empty({ROWS}, 7)))
    self.twin = nn.Embedding({ROWS}, 7)
    self.twin.weight = self.plain.weight
    self.wide = nn.Linear(7, 301)
    self.register_buffer("ramp", torch.arange(7.0), persistent=False)
"""
FORWARD = """
    rows = self.plain(ids) + F.embedding(ids, self.bare.to(ids.device)) + self.given(ids) * self.twin(ids)
    return self.wide(rows.sum(1) + self.bag(ids) * self.ramp + self.bare[-ids[:, 0]] / self.bare.shape[1])
"""
TABLES = {"plain.weight", "bag.weight", "bare", "given.weight"}


@pytest.fixture(autouse=True)
def all_large(monkeypatch):
    monkeypatch.setattr(out_of_core, "SMALLEST_BYTES", 4096)
    monkeypatch.setattr(out_of_core, "TOGETHER_BYTES", 0)
    monkeypatch.setattr(building, "SMALLEST_BYTES", 4096)


def prepare(folder, weights, dtype=torch.float32, init=INIT, forward=FORWARD, top=""):
    """The source, and the same model in plain PyTorch."""
    write_model(folder, INPUTS, init, forward, weights=weights, top=top)
    torch.manual_seed(0)
    model = runpy.run_path(str(folder / "model.py"))["build"]().eval()
    if weights:
        for parameter in model.parameters():
            parameter.data = torch.randn_like(parameter).to(dtype).float()
        state = {name: tensor.to(dtype, copy=True) for name, tensor in model.state_dict().items()}
        (torch.save if weights.endswith(".pt") else save_file)(state, folder / weights)
    return open_folder(folder), model


def assert_as_pytorch(run, model):
    batch = ids(ROWS, 6, 5)
    batch[0], batch[1, :3] = ROWS - 2, [0, 3, ROWS - 1]
    expected = model(torch.from_numpy(batch)).detach()
    np.testing.assert_allclose(run({"ids": batch})["output"], expected, 1e-4, 1e-4)


def in_files(source):
    return {table.name for table in source._tables._tables.values()}


@pytest.mark.parametrize(
    ("weights", "dtype"),
    [
        ("w.safetensors", torch.float32),
        ("w.safetensors", torch.bfloat16),
        ("w.pt", torch.float32),
        ("w.pt", torch.float16),
        (None, torch.float32),
    ],
)
def test_the_reference_reads_rows_from_files(tmp_path, weights, dtype):
    source, model = prepare(tmp_path, weights, dtype)
    assert_as_pytorch(source.run, model)
    assert in_files(source) == TABLES
    assert len(source.notes) == (dtype != torch.float32)
    for bad in (-1, ROWS):
        with pytest.raises(ModelError, match=f"index {bad} is out of range"):
            source.run({"ids": np.array([[bad]])})


@pytest.mark.parametrize(
    "state",
    [
        'self.register_buffer("extra", torch.randn(301), persistent=False)',
        "self.extra = self.bare.detach().sum()",
        f"self.extra = torch.ones({ROWS}, 7).mean()",
        f"held = torch.ones({ROWS}, 7); self.scale = lambda: held[5, 5]",
        "own = torch.Generator().manual_seed(1); self.bare.data.normal_(generator=own); "
        "self.extra = torch.rand(301, generator=own)",
    ],
)
def test_state_that_build_computes_is_kept(tmp_path, state):
    forward = FORWARD.rstrip() + (" * self.extra" if "extra" in state else " * self.scale()")
    source, model = prepare(tmp_path, "w.safetensors", init=f"{INIT}    {state}", forward=forward)
    assert_as_pytorch(source.run, model)
    assert in_files(source) == TABLES


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
@pytest.mark.parametrize("use", ["self.given.weight.mean()", "self.given.weight.data[5].sum()"])
def test_a_table_with_another_use_is_whole_and_says_so(tmp_path, dtype, use):
    source, model = prepare(tmp_path, "w.safetensors", dtype, forward=f"{FORWARD.rstrip()} + {use}")
    assert_as_pytorch(source.run, model)
    assert in_files(source) == TABLES - {"given.weight"}
    assert "given.weight was held in memory whole" in source.notes[-1]


def test_a_table_that_eval_changes_is_no_longer_the_files(tmp_path):
    init = f"{INIT}    self.eval = lambda: self.bare.data.abs_().any() and self"
    source, model = prepare(tmp_path, "w.safetensors", init=init)
    assert_as_pytorch(source.run, model.eval())


def test_tied_tables_that_differ_in_the_file(tmp_path):
    _, model = prepare(tmp_path, "w.safetensors")
    state = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    state["twin.weight"][-1, -1] += 1
    save_file(state, tmp_path / "w.safetensors")
    with pytest.raises(ModelError, match="which the model ties"):
        open_folder(tmp_path)


def test_initial_values_are_part_of_the_key(tmp_path, monkeypatch):
    init = f"{INIT}    self.bare.data[500] = float(os.environ['ROW'])"
    keys = []
    for value in "121":
        monkeypatch.setenv("ROW", value)
        keys.append(prepare(tmp_path, None, init=init, top="import os")[0].key)
    assert keys[0] == keys[2] != keys[1]


@pytest.mark.heavy
@pytest.mark.parametrize("weights", ["w.safetensors", None])
def test_the_cache_holds_no_table(tmp_path, weights):
    source, model = prepare(tmp_path, weights, torch.bfloat16)
    source.export()
    assert (cache_folder() / "export" / source.key / "model.onnx.data").stat().st_size < 4 * 7 * ROWS
    again = open_folder(tmp_path)
    assert again.key == source.key
    graph = again.export()
    again.close()
    assert_as_pytorch(lambda batch: run_standard(graph, batch), model)


def test_a_weights_file_that_changes_meanwhile(tmp_path):
    source, _ = prepare(tmp_path, "w.safetensors")
    (tmp_path / "w.safetensors").touch()
    with pytest.raises(ModelError, match="changed while it was being read"):
        source.run({"ids": ids(ROWS, 2, 2)})
