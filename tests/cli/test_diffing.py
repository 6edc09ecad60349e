import json
import time

import numpy as np
import pytest

import tensorsmith
from tensorsmith.compiler.comparing import running
from tensorsmith.runtime.engine import Engine
from tests.towers import tower_batch, tower_logits, tower_weights, write_tower


def compiled(folder, seed=1, weights=None, **sections):
    folder.mkdir(exist_ok=True)
    batch = tower_batch(200, seed=seed)
    np.savez(folder / f"{folder.name}.npz", **batch, label=tower_logits(batch).argmax(1))
    gates = {"metric": "accuracy", "max_metric_drop": 1.0}
    recipe = write_tower(
        folder, weights, data={"validation": f"{folder.name}.npz"}, validate=gates, **sections
    )
    return tensorsmith.compile(recipe, folder / "out")


@pytest.fixture(scope="module")
def pair(tmp_path_factory):
    root = tmp_path_factory.mktemp("diff")
    return compiled(root / "wide"), compiled(root / "narrow", passes={"quantize": {"weights": "int4"}})


@pytest.fixture(autouse=True)
def brief_timing(monkeypatch):
    monkeypatch.setattr(running, "ROUNDS", 2)
    monkeypatch.setattr(running, "ROUND_SECONDS", 0.01)


def test_changes_are_listed_and_are_no_failure(command, pair):
    shown = json.loads(command("diff", *pair, "--json").out)
    changes = {(each["kind"], each["name"]): (each["a"], each["b"]) for each in shown["changes"]}
    assert changes["precision", "first"] == ("fp32", "int4")
    assert changes["recipe", "passes.quantize.weights"] == ("none", "int4")
    size = shown["figures"][0]
    assert size["b"] == sum(file.stat().st_size for file in (pair[1] / "cpu").iterdir())
    assert "are the same" in command("diff", pair[0], pair[0]).out


@pytest.mark.parametrize("option", ["metric-drop", "kl-increase", "cosine-drop", "agreement-drop"])
def test_each_accuracy_limit_fails_one_way_only(command, pair, option):
    assert f"--max-{option} is 0" in command("diff", *pair, f"--max-{option}", 0, status=1).err
    command("diff", *pair, f"--max-{option}", 0.5)
    command("diff", *pair[::-1], f"--max-{option}", 0)


def test_size_is_limited_as_a_share(command, pair):
    command("diff", *pair, "--max-size-increase", "0%")
    assert "Size went from" in command("diff", *pair[::-1], "--max-size-increase", "10%", status=1).err
    assert "such as 5%" in command("diff", *pair, "--max-size-increase", "0.1", status=2).err
    assert "finite" in command("diff", *pair, "--max-kl-increase", "nan", status=2).err


def test_answers_are_compared_on_the_same_inputs(command, pair, tmp_path):
    other = tower_weights() | {"head": 2 * tower_weights()["head"]}
    doubled = compiled(tmp_path / "doubled", seed=2, weights=other)
    shown = json.loads(command("diff", pair[0], doubled, "--max-difference", 0.01, "--json", status=1).out)
    (distance,) = (each["b"] for each in shown["figures"] if each["passed"] is False)
    assert distance == pytest.approx(np.abs(tower_logits(tower_batch(200))).max(), rel=1e-4)
    assert "same data" in command("diff", pair[0], doubled, "--max-metric-drop", 1, status=2).err


def test_latency_is_measured_and_not_read(command, pair, monkeypatch):
    run, opened = Engine.run, []

    def slowed(engine, batch):
        opened.append(engine)
        time.sleep(0.03 * (engine is not opened[0]))
        return run(engine, batch)

    monkeypatch.setattr(Engine, "run", slowed)
    assert "Latency p50" in command("diff", *pair, "--max-latency-increase", "50%", status=1).err


def test_a_lost_target_and_another_interface_are_regressions(command, pair, artifact, compiled_decoder):
    assert (
        "onnx is passed in A, and missing"
        in command("diff", artifact, pair[0], "--same-interface", status=1).err
    )
    command("diff", artifact, pair[0], "--same-interface", "--target", "cpu")
    assert "They share cpu" in command("diff", artifact, pair[0], "--target", "onnx", status=2).err
    assert "input user" in command("diff", artifact, compiled_decoder[1], "--same-interface", status=1).err
    assert "nothing to judge" in command("diff", artifact, artifact, "--max-metric-drop", 0, status=2).err


def test_decoders_are_timed_in_prefill_and_decode(command, compiled_decoder):
    shown = command("diff", *[compiled_decoder[1]] * 2, "--max-difference", 0, "-t", "cpu").out
    assert "First token" in shown and "Decode step" in shown


def test_data_is_known_by_what_was_judged_and_not_by_its_path(command, tmp_path):
    def judged_on(seed):
        np.savez(tmp_path / "held.npz", **tower_batch(20, seed=seed))
        folder = tmp_path / f"recipe{len(list(tmp_path.iterdir()))}"
        return tensorsmith.compile(write_tower(folder, data={"validation": "../held.npz"}), folder / "out")

    first, same, other = map(judged_on, (1, 1, 2))
    command("diff", first, same, "--max-cosine-drop", 0.1)
    assert "same data" in command("diff", first, other, "--max-cosine-drop", 0.1, status=2).err


def test_losing_the_only_shared_target_is_a_regression(command, pair, tmp_path):
    other = compiled(tmp_path / "other", targets=["onnx"])
    assert "missing in B" in command("diff", pair[0], other, "--max-size-increase", "5%", status=1).err
