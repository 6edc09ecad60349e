import shutil

import numpy as np
import onnx
import onnx.reference
import pytest
import torch
import yaml

import tensorsmith
from tensorsmith.compiler.export.module_source import ModuleSource
from tensorsmith.compiler.pipeline import compile_recipe
from tensorsmith.progress import Progress
from tests.onnx_files import normal, parse
from tests.sources import floats, open_folder, write_model
from tests.towers import read_json, tower_batch, tower_logits, write_recipe, write_tower

BAGS = {
    "inputs": {
        "ids": ["int64", "n"],
        "offsets": ["int64", "bounds"],
        "scale": ["float32", "n"],
        "x": ["float32", "batch", 7],
    },
    "init": """
        self.bag = nn.EmbeddingBag(41, 19, mode="sum", include_last_offset=True, padding_idx=3)
        self.norm = nn.LayerNorm(26)
        self.gate, self.up, self.out = nn.Linear(26, 33), nn.Linear(26, 33), nn.Linear(33, 5)
    """,
    "forward": """
        h = self.norm(torch.cat([self.bag(ids, offsets, scale), x], 1))
        return {"scores": self.out(F.silu(self.gate(h)) * self.up(h)), "hidden": h}
    """,
}


class Notes(Progress):
    def __init__(self):
        self.seen = []

    def note(self, message):
        self.seen.append(message)


def edit(recipe, **sections):
    recipe.write_text(yaml.safe_dump(yaml.safe_load(recipe.read_text()) | sections, sort_keys=False))


def test_a_torch_model_is_exported_once_for_every_choice_of_passes(tmp_path):
    recipe = write_model(tmp_path, **BAGS, targets=["cpu", "onnx"]) / "recipe.yaml"
    batch = {
        "ids": np.array([3, 40, 0, 7]),
        "offsets": np.array([0, 0, 3, 4, 4]),
        "scale": floats(4),
        "x": floats(4, 7),
    }
    expected = open_folder(tmp_path).run(batch)
    for attempt, (passes, tolerance) in enumerate(
        [
            ({}, 1e-5),
            ({"fuse": False}, 1e-5),
            ({"quantize": {"weights": "fp16"}, "quantize_tables": {"default": "fp16+int8"}}, 2e-3),
            (
                {
                    "quantize": {"activations": "int8", "layers": {"up": "fp16"}},
                    "quantize_tables": {"default": "int8"},
                },
                0.05,
            ),
        ]
    ):
        edit(recipe, passes=passes)
        notes = Notes()
        done = compile_recipe(recipe, tmp_path / "out", notes)
        assert any("export" in note.lower() for note in notes.seen) == (attempt > 0)
        for target in ("cpu", "onnx"):
            found = tensorsmith.load(done.path, target).run(batch)
            assert list(found) == ["scores", "hidden"]
            for name in found:
                np.testing.assert_allclose(found[name], expected[name], atol=tolerance)
    ids, offsets, scale, _ = done.manifest.signature.inputs
    assert (ids.id_range, ids.offsets, scale.offsets, offsets.last_offset) == (
        (0, 40),
        "offsets",
        "offsets",
        True,
    )
    assert done.manifest.signature.independent_rows
    assert {entry["name"]: entry["precision"] for entry in done.manifest.passes[-1]["stored"]} == {
        "gate": "int8",
        "up": "fp16",
        "out": "int8",
    }


@pytest.mark.parametrize("passes", [{}, {"quantize": {"weights": "int8"}}])
def test_a_branch_that_export_froze_fails_at_the_axis_limit(tmp_path, passes):
    forward = "y = self.a(x)\nreturn y * 1.002 if x.shape[0] == 1 else y"
    write_model(
        tmp_path, {"x": ["float32", "batch", 20]}, "self.a = nn.Linear(20, 9)", forward, passes=passes
    )
    with pytest.raises(
        tensorsmith.GateError, match=r"(?s)at batch=1, 'output' differs.*The export did the harm"
    ):
        tensorsmith.compile(tmp_path / "recipe.yaml", tmp_path / "out")


def test_attention_takes_a_batch_of_no_rows(tmp_path):
    forward = "h = self.a(x).unflatten(2, (2, 4)).transpose(1, 2)\n"
    forward += "return F.scaled_dot_product_attention(h, h, h).sum(1)"
    write_model(tmp_path, {"x": ["float32", "batch", "length", 6]}, "self.a = nn.Linear(6, 8)", forward)
    batch = {"x": floats(0, 3, 6)}
    found = tensorsmith.load(tensorsmith.compile(tmp_path / "recipe.yaml", tmp_path / "out")).run(batch)
    np.testing.assert_array_equal(found["output"], torch.empty(0, 3, 4).numpy(), strict=True)


def test_the_source_is_not_timed_with_our_own_setup(tmp_path, monkeypatch):
    entered = []
    running = ModuleSource._running
    monkeypatch.setattr(ModuleSource, "_running", lambda *a, **k: entered.append(1) or running(*a, **k))
    write_model(tmp_path, {"x": ["float32", "batch", 3]}, "pass", "return x.relu()")
    done = compile_recipe(tmp_path / "recipe.yaml", tmp_path / "out", Notes())
    assert len(entered) < 50 < done.validation["source_latency"]["runs"]


def test_the_onnx_target_runs_on_onnxs_own_evaluator(tmp_path):
    passes = {"quantize": {"weights": "int4", "activations": "int8"}, "quantize_tables": {"default": "int4"}}
    recipe = write_tower(tmp_path, passes=passes, targets=["onnx", "cpu"], validate={"min_cosine": 0.9})
    out = tensorsmith.compile(recipe, tmp_path / "out")
    model, batch = onnx.load(out / "onnx/model.onnx"), tower_batch(9)
    onnx.checker.check_model(model, full_check=True)
    assert (
        {node.domain for node in model.graph.node} == {entry.domain for entry in model.opset_import} == {""}
    )
    (found,) = onnx.reference.ReferenceEvaluator(model).run(None, batch)
    np.testing.assert_allclose(found, tensorsmith.load(out, "cpu").run(batch)["logits"], atol=0.01)
    np.testing.assert_allclose(found, tower_logits(batch), atol=0.4)


def test_rows_that_depend_on_each_other_are_recorded_as_such(tmp_path):
    model = parse("g (float[batch, 4] x) => (float[batch, 4] y) { y = Softmax<axis = 0>(x) }")
    out = tensorsmith.compile(write_recipe(tmp_path, model), tmp_path / "out")
    assert read_json(out / "manifest.json")["independent_rows"] is False


def test_the_id_follows_content_and_not_place(tmp_path):
    def identify(recipe):
        return read_json(tensorsmith.compile(recipe, recipe.parent / "out") / "manifest.json")["id"]

    first = identify(write_tower(tmp_path / "a"))
    assert identify(shutil.copytree(tmp_path / "a", tmp_path / "b") / "recipe.yaml") == first
    assert identify(write_tower(tmp_path / "a", passes={"fuse": False})) != first


def test_calibration_is_cached_until_the_data_changes(tmp_path):
    loudness = np.where(np.arange(64) == 5, 400, 1).astype(np.float32)
    model = parse(
        "g (float[batch, 64] x) => (float[batch, 9] y) { y = Gemm<transB = 1>(x, w) }",
        w=normal(9, 64) / loudness,
    )
    data = {"calibration": "seen.npz", "validation": "unseen.npz"}
    recipe = write_recipe(tmp_path, model, data=data, passes={"quantize": {"activations": "int8"}})
    np.savez(tmp_path / "seen.npz", x=normal(100, 64) * loudness)
    np.savez(tmp_path / "unseen.npz", x=normal(101, 64) * loudness)
    for reused in (False, True):
        notes = Notes()
        compile_recipe(recipe, tmp_path / "out", notes)
        assert ("Reused the cached calibration" in notes.seen) == reused
    np.savez(tmp_path / "seen.npz", x=normal(100, 64) / loudness)
    with pytest.raises(tensorsmith.GateError):
        compile_recipe(recipe, tmp_path / "out", Notes())


def test_a_cached_calibration_gives_the_engine_that_a_fresh_one_would(tmp_path, monkeypatch):
    def engine_bytes(tables, cache):
        monkeypatch.setenv("TENSORSMITH_CACHE", str(tmp_path / cache))
        passes = {"quantize": {"weights": "int4"}, "quantize_tables": {"default": tables}}
        recipe = write_tower(
            tmp_path, passes=passes, data={"calibration": "seen.npz"}, validate={"min_cosine": 0.5}
        )
        done = compile_recipe(recipe, tmp_path / "out", Notes())
        assert done.manifest.passes[-1]["applied"]["smoothed layers"]
        return [done.manifest.files[name] for name in done.manifest.files_of("cpu")]

    batch = tower_batch(200)
    np.savez(tmp_path / "seen.npz", **batch | {"dense": 50 * batch["dense"]})
    engine_bytes("int2", "warm")
    assert engine_bytes("int8", "warm") == engine_bytes("int8", "cold")


@pytest.mark.parametrize(
    ("sections", "line", "message"),
    [
        (
            {"passes": {"quantize": {"skip": ["head", "frist"]}}},
            8,
            "'frist' matches no layer. The nearest is 'first'",
        ),
        ({"passes": {"quantize_tables": {"tables": {"x*": "int4"}}}}, 7, "matches no table"),
        ({"passes": {"quantize": {"skip": ["*"]}}}, 5, "quantize changes nothing"),
        ({"passes": {"quantize_tables": {"default": "fp32"}}}, 5, "quantize_tables changes nothing"),
        ({"axes": {"bacth": {"opt": 4}}}, 5, "no dynamic axis 'bacth'. Did you mean 'batch'"),
        ({"validate": {"output": "scores"}}, 5, "Its outputs are logits"),
    ],
)
def test_a_recipe_that_does_not_fit_the_model_gets_its_line(tmp_path, sections, line, message):
    with pytest.raises(tensorsmith.RecipeError, match=rf"recipe\.yaml:{line}: .*{message}"):
        tensorsmith.compile(write_tower(tmp_path, **sections), tmp_path / "out")
    assert sorted(path.name for path in tmp_path.iterdir()) == ["model.onnx", "recipe.yaml"]


def test_names_stay_text_in_the_report(tmp_path):
    model = parse("g (float[batch, 4] x) => (float[batch, 4] y) { y = Relu(x) }")
    model.graph.output[0].name = model.graph.node[0].output[0] = "<script>alert(1)</script>"
    report = (
        tensorsmith.compile(write_recipe(tmp_path, model), tmp_path / "out") / "report.html"
    ).read_text()
    assert "<script>" not in report
    assert "&lt;script&gt;alert(1)" in report


def test_a_computed_id_out_of_range_is_named_on_every_target(tmp_path):
    init, forward = "self.fields = nn.Embedding(30, 4)", "return self.fields(ids + torch.tensor([0, 20]))"
    write_model(tmp_path, {"ids": ["int64", "batch", 2]}, init, forward, targets=["cpu", "onnx"])
    out = tensorsmith.compile(tmp_path / "recipe.yaml", tmp_path / "out")
    for target in ("cpu", "onnx"):
        for ids, value in (([[-3, 0]], -3), ([[0, 11]], 31)):
            with pytest.raises(
                tensorsmith.InputError, match=rf"table 'fields'.* {value}\b.*Valid ids are 0 to 29"
            ):
                tensorsmith.load(out, target).run({"ids": ids})
