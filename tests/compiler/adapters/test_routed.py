import json

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

import tensorsmith
from tensorsmith.compiler.validation.again import validate_again
from tensorsmith.dialect.route import Policy
from tensorsmith.errors import GateError
from tensorsmith.passes import route
from tensorsmith.progress import Progress
from tests.lora import save_adapter
from tests.sources import floats, ids

ROUTER = """
import torch

class Router(torch.nn.Module):
    def forward(self, x):
        # A negative last feature stands for a missing one.
        return x[:, :3] * 2 + torch.tensor([0.0, 0.3, IDLE]) + 0 * x[:, -1:].add(1).sqrt()

def build():
    return Router()
"""
BATCH = {"ids": ids(23, 120, 4), "x": floats(120, 10)}


def write(net, seeds=(0, 1, 2), idle=0.0, keys=None, **router):
    for name, seed in zip("abc", seeds, strict=True):
        save_adapter(
            net.model, net.folder / name, seed, target_modules=["first", "head"][: 1 + (name != "b")], r=2
        )
    (net.folder / "router.py").write_text(ROUTER.replace("IDLE", str(idle)))
    np.savez(net.folder / "data.npz", **BATCH, label=ids(3, 120))
    adapters = {"lora": {name: name for name in "abc"}, "router": {"torch": "router.py:build", **router}}
    return net.recipe(adapters=adapters, data={"validation": "data.npz"}, **keys or {})


def routed_answer(net, shares):
    """The model with each row's own weights."""
    heads, rows = [load_file(net.folder / name / "adapter_model.safetensors") for name in "abc"], []
    for row, own in enumerate(shares):
        state = {key: each.clone() for key, each in net.model.state_dict().items()}
        for share, head in zip(own, heads, strict=True):
            for key in (key for key in head if "lora_A" in key):
                state[f"{key.split('.')[2]}.weight"] += share * 3 * head[key.replace("_A", "_B")] @ head[key]
        inputs = {name: torch.from_numpy(each[row : row + 1]) for name, each in BATCH.items()}
        rows.append(torch.func.functional_call(net.model, state, (), inputs))
    return torch.cat(rows).numpy()


def test_a_mix_of_two_heads_with_a_fallback(net):
    artifact = tensorsmith.compile(
        write(net, top_k=2, temperature=0.7, fallback="b"), net.folder / "artifact"
    )
    logits, missing = BATCH["x"][:, :3] * 2 + [0, 0.3, 0], BATCH["x"][:, -1] < -1
    shares = np.exp(logits / 0.7) * (logits > logits.min(1, keepdims=True))
    shares[missing] = [0, 1, 0]
    with tensorsmith.load(artifact) as engine:
        found = engine.run(BATCH)
    assert 0 < missing.sum() < 60
    np.testing.assert_array_equal(found["adapter"], np.where(missing, 1, logits.argmax(1)))
    np.testing.assert_allclose(
        found["output"], routed_answer(net, shares / shares.sum(1, keepdims=True)), atol=2e-5
    )

    record = json.loads((artifact / "validation.json").read_text())["targets"]["cpu"]
    assert record["adapters"]["b"]["routed_share"] == (found["adapter"] == 1).mean()
    assert not any("Warning" in note for note in record["data"]["notes"])
    for data in (None, net.folder / "data.npz"):
        again = validate_again(artifact, data, None, None, Progress())[1]["targets"]["cpu"]
        assert (again["status"], again["base"]["status"], len(again["adapters"])) == ("passed", "passed", 3)


def test_idle_and_twin_heads_are_warnings_and_the_metric_reads_the_routed_model(net):
    keys = {"passes": {"quantize": True}, "validate": {"metric": "accuracy", "max_metric_drop": 0.05}}
    artifact = tensorsmith.compile(write(net, (0, 1, 0), -9.0, keys), net.folder / "artifact")
    record = json.loads((artifact / "validation.json").read_text())["targets"]["cpu"]
    warnings = [note for note in record["data"]["notes"] if "Warning" in note]
    assert len(warnings) == 2
    assert "'c' gets 0.0% of the rows" in warnings[0]
    assert "'a' and 'c' give the same answers" in warnings[1]
    logits = BATCH["x"][:, :3] * 2 + [0, 0.3, -9]
    shares = np.eye(3)[logits.argmax(1)] * (BATCH["x"][:, -1:] >= -1)
    accuracy = (routed_answer(net, shares).argmax(1) == ids(3, 120)).mean()
    assert record["figures"]["output"]["source_accuracy"]["value"] == pytest.approx(accuracy)


def test_a_wrong_choice_fails_whatever_the_gates(net, monkeypatch):
    recipe = write(net, keys={"validate": {"min_cosine": 0.1}})
    monkeypatch.setattr(
        route.route, "Policy", lambda heads, temperature, top_k, _: Policy(heads, temperature, top_k, 0)
    )
    with pytest.raises(GateError, match="min_top1_agreement on 'adapter'"):
        tensorsmith.compile(recipe, net.folder / "artifact")
