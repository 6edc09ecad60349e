"""`auto` on other kinds of model, and beside adapters, splits and placed tables."""

import runpy

import numpy as np
import pytest
import torch
import yaml

import tensorsmith
from tensorsmith.artifact.manifest import read_manifest
from tests.decoders import VOCABULARY, save_decoder
from tests.lora import save_adapter, with_adapter
from tests.narrowing import error
from tests.onnx_files import normal, parse
from tests.sources import write_model
from tests.towers import contents, tower_batch, tower_logits, write_recipe, write_tower

SMALLEST = {"quantize": "auto", "auto": {"goal": "smallest"}}


def compile_twice(recipe):
    """The artifact, whose own recipe gives the same engine, and its units' precisions."""
    out = tensorsmith.compile(recipe, recipe.parent / "deep/out")
    again = tensorsmith.compile(out / "recipe.yaml", recipe.parent / "again")
    assert contents(again / "cpu") == contents(out / "cpu")
    return out, {each["name"]: each["chosen"] for each in read_manifest(out).passes[-1]["sensitivity"]}


@pytest.mark.parametrize(
    ("family", "config", "data"),
    [
        ("llama", {"tie_word_embeddings": True}, {"calibration": "ids.npz"}),
        pytest.param("granitemoe", {}, {}, marks=pytest.mark.heavy),
    ],
)
def test_a_decoder_keeps_its_kl_on_new_text(tmp_path, family, config, data):
    np.savez(tmp_path / "ids.npz", input_ids=np.random.default_rng(0).integers(3, VOCABULARY, (32, 64)))
    model = save_decoder(
        tmp_path / "model", family, num_hidden_layers=1, max_position_embeddings=64, **config
    )
    passes = SMALLEST | {"quantize_tables": "auto", "page_kv": {"dtype": "int8"}}
    recipe = {"model": {"hf": "model"}, "data": data, "passes": passes, "validate": {"max_kl": 0.01}}
    (tmp_path / "recipe.yaml").write_text(yaml.safe_dump(recipe))
    out, chosen = compile_twice(tmp_path / "recipe.yaml")
    assert {"int4", "int8"} <= set(chosen.values())
    assert not any("router" in name for name in chosen)

    ids = np.random.default_rng(5).integers(3, VOCABULARY, (8, 60))
    with tensorsmith.load(out) as engine, torch.no_grad():
        found = torch.tensor(np.stack([engine.logits(row.tolist()) for row in ids])).log_softmax(2)
        exact = model(torch.from_numpy(ids)).logits.log_softmax(2)
    assert 0.002 < (exact.exp() * (exact - found)).sum(2).mean() < 0.012


@pytest.mark.heavy
def test_a_torch_model_with_an_adapter_and_joined_layers(tmp_path):
    init = """
        torch.manual_seed(0)
        self.q, self.k, self.v, self.out = *(nn.Linear(20, 33) for _ in "qkv"), nn.Linear(33, 5)
    """
    forward = "return self.out(self.q(x).tanh() * self.k(x) + self.v(x))"
    passes = SMALLEST | {"quantize": {"weights": "auto", "layers": {"k": "int8"}}}
    keys = {"passes": passes, "adapters": {"lora": {"a": "a"}}, "validate": {"min_cosine": 0.9995}}
    write_model(tmp_path, {"x": ("float32", "batch", 20)}, init, forward, **keys)
    model = runpy.run_path(str(tmp_path / "model.py"))["build"]().eval()
    save_adapter(model, tmp_path / "a")
    out, chosen = compile_twice(tmp_path / "recipe.yaml")
    assert "out" in chosen
    assert "q + k + v are one product" in str(read_manifest(out).passes[-1]["notes"])
    x = normal(50, 20)
    with tensorsmith.load(out) as engine, torch.no_grad():
        expected = with_adapter(model, tmp_path / "a")(torch.from_numpy(x)).numpy()
        assert error(engine.run({"x": x}, adapters="a")["output"], expected) < 0.04


@pytest.mark.heavy
def test_convolutions(tmp_path):
    text = """net (float[batch, 3, 6, 6] x) => (float[batch, 7] y) {
        a = Conv(x, kernel) b = Relu(a) c = Flatten(b) y = MatMul(c, head)
    }"""
    model = parse(text, kernel=normal(11, 3, 3, 3), head=normal(176, 7))
    _, loose = compile_twice(write_recipe(tmp_path, model, passes=SMALLEST, validate={"min_cosine": 0.9}))
    _, tight = compile_twice(write_recipe(tmp_path, model, passes=SMALLEST, validate={"min_cosine": 0.9997}))
    assert (loose["kernel"], tight["kernel"]) == ("int4", "int8")


@pytest.mark.parametrize(
    "more",
    [
        {
            "place_tables": {"access_log": "rows.npz"},
            "quantize_tables": {"default": "auto", "tables": {"films": "by_use"}},
        },
        pytest.param(
            {"split": {"tables": 2}, "quantize_tables": "auto"}, marks=[pytest.mark.mpi, pytest.mark.heavy]
        ),
    ],
)
def test_placed_and_split_tables(tmp_path, more):
    np.savez(tmp_path / "rows.npz", **tower_batch(300))
    keys = {"data": {"validation": "rows.npz"}, "validate": {"min_cosine": 0.995}}
    out, _ = compile_twice(write_tower(tmp_path, passes=SMALLEST | more, **keys))
    batch = tower_batch(100, seed=4)
    with tensorsmith.load(out) as engine:
        assert 0.01 < error(engine.run(batch)["logits"], tower_logits(batch)) < 0.12
