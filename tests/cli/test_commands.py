import contextlib
import json
import os
import pty
import shutil
import subprocess
import sys

import numpy as np
import pytest

import tensorsmith
from tensorsmith.compiler import pipeline
from tensorsmith.compiler.export import open_source
from tensorsmith.compiler.validation import again
from tensorsmith.compiler.validation.target import validate_target
from tensorsmith.progress import Progress
from tests.onnx_files import normal, parse
from tests.towers import (
    python,
    read_json,
    tower_batch,
    tower_logits,
    tower_weights,
    write_recipe,
    write_tower,
)


def test_from_init_to_a_run(command, tmp_path):
    write_tower(tmp_path / "models")
    command("init", "models/model.onnx")
    assert "already exists" in command("init", "models/model.onnx", status=2).err
    command("init", "models/model.onnx", "--out", "new folder/")
    assert "../models/model.onnx" in (tmp_path / "new folder/recipe.yaml").read_text()
    printed = command("compile", "recipe.yaml")
    assert all(word in printed.out for word in ("Size", "Cosine", "Latency p99", "passed", "synthetic"))
    assert "Validate cpu" in printed.err

    (artifact,) = (tmp_path / "build").iterdir()
    batch = tower_batch(6)
    np.savez("in.npz", **batch | {"dense": batch["dense"].astype(np.float64)}, label=np.ones(6))
    command("run", artifact, "--input", "in.npz", "--output", "out.npz")
    np.testing.assert_allclose(np.load("out.npz")["logits"], tower_logits(batch), atol=1e-5)


def test_inspect_checks_every_file(command, artifact):
    assert "ids 0 to 69" in command("inspect", artifact).out
    found = json.loads(command("inspect", artifact, "--json").out)
    assert [log["name"] for log in found["passes"]] == ["recognise", "fuse"]
    assert found["validation"]["targets"]["onnx"]["status"] == "passed"
    (artifact / "validation.json").write_text("{}")
    assert "validation.json is cut short or altered" in command("inspect", artifact, status=2).err


def test_bench_reports_percentiles_throughput_and_memory(command, artifact):
    found = json.loads(
        command("bench", artifact, "--json", "--seconds", 0.05, "--axis", "batch=3", "--threads", 1).out
    )
    assert 0 < found["p50_ms"] <= found["p95_ms"] <= found["p99_ms"]
    assert (found["shapes"]["history"], found["rows"], found["threads"]) == ([3, 32], 3, 1)
    assert found["peak_memory_bytes"] > 10**7
    assert "rows/s" in command("bench", artifact, "--seconds", 0).out
    assert "The axes are batch, items" in command("bench", artifact, "--axis", "rows=3", status=2).err


def test_validate_needs_no_source_and_keeps_the_id(command, artifact, tmp_path):
    moved = shutil.move(artifact, tmp_path / "moved")
    shutil.rmtree(artifact.parent)
    before = read_json(moved / "manifest.json")["id"]
    assert list(json.loads(command("validate", moved, "--target", "onnx", "--json").out)["targets"]) == [
        "onnx"
    ]
    after = json.loads(command("inspect", moved, "--json").out)
    assert after["id"] == before
    assert "sample" in after["validation"]["targets"]["onnx"]["data"]["description"]


def test_validate_on_new_data_runs_the_source_and_records_a_failure(command, tmp_path):
    np.savez("calm.npz", **tower_batch(50))
    np.savez("wild.npz", **tower_batch(50) | {"dense": 1e3 * tower_batch(50)["dense"]})
    gates = {"max_abs_error": 0.1, "keep_sample": False}
    command("compile", write_tower(tmp_path / "m", passes={"quantize": {}}, validate=gates), "--out", "out")
    assert not (tmp_path / "out/sample.npz").exists()
    assert "keep_sample" in command("validate", "out", status=2).err

    assert "max_abs_error" in command("validate", "out", "--data", "wild.npz", status=1).err
    assert read_json(tmp_path / "out/validation.json")["targets"]["cpu"]["status"] == "failed"
    shutil.move("m", "elsewhere")
    assert "--recipe" in command("validate", "out", "--data", "calm.npz", status=2).err
    command("validate", "out", "--data", "calm.npz", "--recipe", "elsewhere/recipe.yaml")
    other = write_tower(tmp_path / "m", tower_weights(seed=3))
    assert (
        "model.onnx has changed"
        in command("validate", "out", "--data", "calm.npz", "--recipe", other, status=2).err
    )


def test_the_kept_sample_is_small(command, tmp_path):
    np.savez("data.npz", **tower_batch(30_000, items=20))
    command("compile", write_tower(tmp_path, data={"validation": "data.npz"}), "--out", "out")
    assert (tmp_path / "out/sample.npz").stat().st_size < 300_000
    command("validate", "out")


def test_exit_statuses_and_tracebacks(command, tmp_path):
    recipe = write_tower(tmp_path, passes={"quantize": {}}, validate={"max_abs_error": 0})
    failed = command("compile", recipe, "--json", status=1)
    assert json.loads(failed.out)["report"] in failed.err
    assert not (tmp_path / "build/tower").exists()
    for arguments in (
        ["compile", "absent.yaml"],
        ["inspect", tmp_path],
        ["bench", "absent"],
        ["validate", recipe],
    ):
        assert command(*arguments, status=2).err.startswith("error: ")
        assert "Traceback" in command(*arguments, "--verbose", status=2).err


def test_a_terminal_gets_progress_bars(tmp_path):
    leader, follower = pty.openpty()
    arguments = [sys.executable, "-m", "tensorsmith", "compile", write_tower(tmp_path), "--json"]
    environment = {name: value for name, value in os.environ.items() if name != "CI"} | {"TERM": "xterm"}
    with subprocess.Popen(
        arguments, cwd=tmp_path, env=environment, stdout=subprocess.PIPE, stderr=follower
    ) as process:
        os.close(follower)
        drawn = b""
        with contextlib.suppress(OSError):
            while chunk := os.read(leader, 4096):
                drawn += chunk
        assert json.load(process.stdout)["status"] == "passed"
    os.close(leader)
    assert b"100%" in drawn


def test_help_loads_nothing_heavy():
    code = (
        "import atexit, sys; from tensorsmith.cli import compile_main; "
        "atexit.register(lambda: print({'numpy', 'onnxruntime', 'pydantic', 'torch'} & set(sys.modules))); "
        "compile_main()"
    )
    printed = python(code, "--help").stdout
    assert "--out" in printed
    assert printed.endswith("set()\n")


def test_validating_again_keeps_the_compiles_figures_and_needs_no_old_data(command, tmp_path):
    np.savez("old.npz", **tower_batch(300))
    np.savez("new.npz", **tower_batch(7, seed=2))
    recipe = write_tower(tmp_path, passes={"quantize": {}}, data={"validation": "old.npz"})
    summary = command("compile", recipe, "--out", "out").out.partition("Validated on")[0]
    (tmp_path / "old.npz").unlink()
    for _ in range(2):
        command("validate", "out", "--data", "new.npz")
    shown = command("inspect", "out").out
    assert shown.startswith(summary)
    for text in (shown, (tmp_path / "out/report.html").read_text()):
        assert "Validated on 300 rows of old.npz" in text
        assert "cpu passed when validated again on 7 rows of new.npz" in text


@pytest.mark.parametrize("other", ["compile", "validate"])
def test_validate_does_not_damage_what_another_command_wrote_meanwhile(command, artifact, monkeypatch, other):
    def interrupted(*arguments):
        monkeypatch.setattr(again, "validate_target", validate_target)
        outcome = validate_target(*arguments)
        if other == "compile":
            tensorsmith.compile(write_tower(artifact.parent, tower_weights(seed=4)), artifact)
        else:
            again.validate_again(artifact, None, None, "onnx", Progress())
        return outcome

    monkeypatch.setattr(again, "validate_target", interrupted)
    command("validate", artifact, "--target", "cpu", status=int(other == "compile"))
    assert command("inspect", artifact).out.count("passed when validated again") == 2 * (other == "validate")


def test_what_a_model_prints_stays_out_of_the_json(command, tmp_path, monkeypatch):
    def chatty(*arguments):
        print("loading weights")
        return open_source(*arguments)

    monkeypatch.setattr(pipeline, "open_source", chatty)
    printed = command("compile", write_tower(tmp_path), "--json")
    assert json.loads(printed.out)["status"] == "passed"
    assert "loading weights" in printed.err


def test_run_writes_through_a_link(command, artifact, tmp_path):
    np.savez("in.npz", **tower_batch(2))
    (tmp_path / "latest.npz").symlink_to("kept.npz")
    command("run", artifact, "--input", "in.npz", "--output", "latest.npz")
    assert np.load("kept.npz")["logits"].shape == (2, 3)


def test_bench_uses_the_sample_for_a_model_that_refuses_synthetic_inputs(command, tmp_path):
    graph = "g (float[n] x, int64[2] size) => (float[a, b] y) { s = Add(size, two) y = Reshape(x, s) }"
    np.savez("data.npz", x=normal(35), size=[3, 5])
    recipe = write_recipe(tmp_path, parse(graph, two=np.int64(2)), data={"validation": "data.npz"})
    command("compile", recipe, "--out", "out")
    assert "the artifact's sample" in command("bench", "out", "--seconds", 0).out
    assert "--input" in command("bench", "out", "--axis", "n=11", status=1).err


def test_running_out_of_memory_is_no_internal_error(command, artifact):
    assert command("bench", artifact, "--axis", f"batch={2**55}", status=1).err.startswith(
        "error: out of memory"
    )
