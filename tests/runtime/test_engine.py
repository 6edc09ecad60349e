import copy
import os
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

import tensorsmith
from tensorsmith.runtime.tables.pages import has_huge_pages
from tests.onnx_files import normal, parse
from tests.towers import python, tower_batch, tower_logits, write_recipe

TARGETS = ["cpu", "onnx"]


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize(("rows", "items"), [(0, 3), (1, 1), (7, 0), (1000, 200)])
def test_a_moved_artifact_takes_any_size(artifact, tmp_path, target, rows, items):
    moved = shutil.move(artifact, tmp_path / "déplacé ici")
    shutil.rmtree(artifact.parent)
    batch = tower_batch(rows, items)
    with tensorsmith.load(moved, target) as engine:
        np.testing.assert_allclose(engine.run(batch)["logits"], tower_logits(batch), atol=1e-4, strict=True)


@pytest.mark.parametrize("copy", [os.link, os.symlink])
def test_an_artifact_made_of_links_loads(artifact, tmp_path, copy):
    linked = shutil.copytree(artifact, tmp_path / "links", copy_function=copy)
    batch = tower_batch(3)
    np.testing.assert_allclose(tensorsmith.load(linked).run(batch)["logits"], tower_logits(batch), atol=1e-5)


@pytest.mark.parametrize("target", TARGETS)
def test_threads_with_bad_inputs_disturb_no_others(artifact, target):
    def call(seed):
        batch = tower_batch(1 + seed, seed=seed)
        if seed % 4 == 0:
            batch["history"][seed, 2] = -1
            with pytest.raises(
                tensorsmith.InputError, match=rf"history\[{seed}, 2\] is -1\. Valid ids are 0 to 69"
            ):
                engine.run(batch)
        else:
            np.testing.assert_allclose(engine.run(batch)["logits"], tower_logits(batch), atol=1e-5)

    with tensorsmith.load(artifact, target) as engine, ThreadPoolExecutor(8) as pool:
        list(pool.map(call, range(64)))
        assert (engine.stats()["runs"], engine.stats()["errors"]) == (48, 16)


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("bad", [-2, 9])
def test_a_column_of_ids_is_checked_against_its_own_table(tmp_path, target, bad):
    graph = """g (int64[batch, 2] ids) => (float[batch, 4] y) {
        zero = Constant<value = int64 {0}>()  one = Constant<value = int64 {1}>()
        a = Gather<axis = 1>(ids, zero)  b = Gather<axis = 1>(ids, one)
        u = Gather(large, a)  v = Gather(small, b)  y = Add(u, v) }"""
    large, small = normal(90, 4), normal(9, 4)
    recipe = write_recipe(tmp_path, parse(graph, large=large, small=small), targets=[target])
    with tensorsmith.load(tensorsmith.compile(recipe, tmp_path / "out")) as engine:
        np.testing.assert_allclose(engine.run({"ids": [[89, 8]]})["y"][0], large[89] + small[8])
        with pytest.raises(tensorsmith.InputError, match=rf"'ids'.*\[1.*\] is {bad}\. Valid ids are 0 to 8"):
            engine.run({"ids": [[89, 8], [3, bad]]})


def test_misuse_is_refused(artifact):
    with pytest.raises(tensorsmith.ArtifactError, match=r"not built for target 'cuda'\. It has cpu, onnx"):
        tensorsmith.load(artifact, "cuda")
    with pytest.raises(tensorsmith.InputError, match="threads must be"):
        tensorsmith.load(artifact, threads=0)
    with tensorsmith.load(artifact) as engine:
        assert engine.target == "cpu"
        with pytest.raises(tensorsmith.InputError, match="has no adapters"):
            engine.run(tower_batch(2), adapters=[None, "legal"])
    with pytest.raises(tensorsmith.RunError, match="closed"):
        engine.run(tower_batch(2))


def test_loading_needs_no_compiler_and_reports_nothing_home(artifact):
    code = (
        "import os, sys, tensorsmith; tensorsmith.load(sys.argv[1]); "
        "print(os.environ['ORT_DISABLE_TELEMETRY'], {'torch', 'onnx', 'pydantic'} & set(sys.modules))"
    )
    assert python(code, artifact, env={}).stdout == "1 set()\n"
    assert python(code, artifact, env={"ORT_DISABLE_TELEMETRY": "0"}).stdout == "0 set()\n"


def test_a_large_table_is_held_in_memory_and_outlives_its_file(tmp_path):
    if not has_huge_pages():
        pytest.skip("this system has no transparent huge pages")
    table = normal(40_001, 67)
    model = parse("g (int64[batch] ids) => (float[batch, 67] y) { y = Gather(table, ids) }", table=table)
    out = tensorsmith.compile(write_recipe(tmp_path, model), tmp_path / "out")
    with tensorsmith.load(out) as engine:
        data = out / "cpu/model.onnx.data"
        with data.open("r+b") as file:
            file.write(bytes(data.stat().st_size))
        np.testing.assert_array_equal(engine.run({"ids": [40_000, 0, 77]})["y"], table[[40_000, 0, 77]])


@pytest.mark.parametrize("ending", ["engine.close()", "pass"])
def test_a_forked_child_runs_an_inherited_engine_and_exits(artifact, ending):
    code = f"""
import os, signal, sys, numpy, tensorsmith
engine = tensorsmith.load(sys.argv[1], threads=numpy.int64(3))
batch = dict(user=[1] * 900, history=[[2, 3]] * 900, dense=[[0.5] * 5] * 900)
before = engine.run(batch)["logits"]
if os.fork() == 0:
    signal.alarm(20)
    same = (engine.run(batch)["logits"] == before).all()
    {ending}
    sys.exit(0 if same else 1)
print(os.wait()[1], (engine.run(batch)["logits"] == before).all())
"""
    assert python(code, artifact).stdout == "0 True\n"


def test_closing_ends_the_threads(artifact):
    tensorsmith.load(artifact).close()
    before = len(list(Path("/proc/self/task").iterdir()))
    with tensorsmith.load(artifact, threads=9) as engine:
        engine.run(tower_batch(2))
    assert len(list(Path("/proc/self/task").iterdir())) < before + 4


def test_a_target_that_cannot_run_here_names_those_that_can(tmp_path, monkeypatch, artifact):
    monkeypatch.setenv("TENSORSMITH_KERNELS", str(tmp_path / "absent.so"))
    with pytest.raises(tensorsmith.TensorsmithError, match=r"can run here: onnx$"):
        tensorsmith.load(artifact)


def test_a_missing_extra_can_be_raised_in_a_worker_process():
    error = tensorsmith.MissingExtraError("Exporting", "torch", "export")
    assert str(copy.deepcopy(error)) == str(error)


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize(
    ("table", "result"),
    [
        (normal(50), "float[batch]"),
        (normal(50, 2, 3), "float[batch, 2, 3]"),
        (np.arange(50)[::-1], "int64[batch]"),
    ],
)
def test_a_negative_id_is_not_wrapped_in_a_weight_that_is_no_float_matrix(tmp_path, target, table, result):
    model = parse(f"g (int64[batch] ids) => ({result} y) {{ y = Gather(table, ids) }}", table=table)
    with tensorsmith.load(
        tensorsmith.compile(write_recipe(tmp_path, model, targets=[target]), tmp_path / "o")
    ) as engine:
        np.testing.assert_array_equal(engine.run({"ids": [49, 0]})["y"], table[[49, 0]])
        with pytest.raises(tensorsmith.InputError, match=r"ids\[1\] is -1\. Valid ids are 0 to 49"):
            engine.run({"ids": [3, -1]})


@pytest.mark.parametrize("opset", [11, 23])
def test_a_recurrent_layer_in_an_onnx_source_survives_an_empty_input(tmp_path, opset):
    graph = (
        "g (float[steps, batch, 3] x) => (float[steps, 1, batch, 5] y) { y = GRU<hidden_size = 5>(x, w, r) }"
    )
    model = parse(graph, opset, w=normal(1, 15, 3), r=normal(1, 15, 5))
    with tensorsmith.load(tensorsmith.compile(write_recipe(tmp_path, model), tmp_path / "out")) as engine:
        assert engine.run({"x": normal(4, 0, 3)})["y"].shape == (4, 1, 0, 5)
        with pytest.raises(tensorsmith.RunError, match=r"x \[0, 2, 3\]"):
            engine.run({"x": normal(0, 2, 3)})


@pytest.mark.parametrize("target", TARGETS)
def test_a_layout_seen_before_excuses_no_bad_or_strided_values(artifact, target):
    batch = tower_batch(4)
    with tensorsmith.load(artifact, target) as engine:
        for _ in range(2):
            for dense in (
                batch["dense"],
                np.asfortranarray(batch["dense"]),
                batch["dense"].astype(np.float64),
            ):
                found = engine.run(batch | {"dense": dense, "user": batch["user"][::-1].copy()[::-1]})[
                    "logits"
                ]
                np.testing.assert_allclose(found, tower_logits(batch), atol=1e-5)
            engine.run(batch)
            with pytest.raises(tensorsmith.InputError, match=r"user\[2\] is 50"):
                engine.run(batch | {"user": np.array([0, 1, 50, 3])})
            with pytest.raises(tensorsmith.InputError, match="does not fit in float32"):
                engine.run(batch | {"dense": np.full((4, 5), 1e300)})
