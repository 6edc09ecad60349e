import shutil
from dataclasses import replace

import numpy as np
import onnxruntime
import pytest
from google.protobuf import text_format

import tensorsmith
from tensorsmith.artifact.manifest import HostRecord, read_manifest
from tensorsmith.errors import ArtifactError, InputError
from tensorsmith.gpu import FULL, RTX, GpuRecord, IdCheck, PlanRecord, Profile
from tensorsmith.serving.shipping import pbtxt
from tensorsmith.serving.shipping.shipment import ship
from tests.onnx_files import normal, parse
from tests.serving.shipping import models
from tests.serving.shipping.configs import client_shapes, engine_shapes, kind, read_config, schema
from tests.tiered_towers import large_weights, skewed_batch, write_tiered
from tests.towers import tower_batch, tower_logits, write_recipe


@pytest.fixture
def shipped(tmp_path):
    def run(artifact, **options):
        done = ship(artifact, tmp_path / "models", **options)
        return done, read_config(tmp_path / "models" / done.model), tmp_path / "models" / done.model / "1"

    return run


@pytest.fixture(scope="module")
def dense(tmp_path_factory, private_cache):
    folder = tmp_path_factory.mktemp("dense")
    return models.compile_graph(folder, models.DENSE, targets=["cpu", "onnx"], axes={"batch": {"max": 37}})


def plain_session(version, config):
    """ONNX Runtime with none of our settings or kernels, on a graph that agrees with the config."""
    session = onnxruntime.InferenceSession(str(version / "model.onnx"), providers=["CPUExecutionProvider"])
    declared = {
        each.name: [size if isinstance(size, int) else -1 for size in each.shape] or [1]
        for each in (*session.get_inputs(), *session.get_outputs())
    }
    assert declared == engine_shapes(config)
    return session


def as_gpu_target(artifact, folder, target, gpu, **fields):
    """The `onnx` target's graph under a GPU target's name. A plan's file holds its GPU's name."""
    copy = shutil.copytree(artifact, folder / "claimed")
    (copy / "onnx").rename(copy / target)
    for plan in gpu.plans:
        (copy / plan.file).write_text(plan.gpu)

    def change(manifest):
        record = replace(manifest.targets["onnx"], model=f"{target}/model.onnx", gpu=gpu, **fields)
        return replace(manifest, targets={target: record})

    return models.rewrite(copy, change)


def plans(*gpus, flavour=FULL, **fields):
    built = [PlanRecord(f"tensorrt/{gpu}.plan", gpu, flavour, "11.4") for gpu in gpus]
    return GpuRecord("fp16", [Profile("default", {"batch": [1, 8, 29]})], built, **fields)


@pytest.mark.parametrize("target", ["cpu", "onnx"])
def test_a_standard_graph_goes_to_onnx_runtime_and_is_batched(dense, shipped, target):
    done, config, version = shipped(dense, target=target)
    assert (done.backend, done.batching, kind(config)) == ("onnxruntime", "triton", "KIND_CPU")
    assert config.max_batch_size == 37 and config.HasField("dynamic_batching")
    x = normal(7, 5)
    np.testing.assert_allclose(
        plain_session(version, config).run(None, {"x": x})[0], np.tanh(x @ models.WEIGHT), atol=1e-5
    )


@pytest.mark.parametrize(
    ("graph", "most", "shapes"),
    [
        (models.SCORE, True, {"x": [-1, 5], "y": [-1, 1]}),
        (models.CENTRED, False, {"x": [-1, 5], "y": [-1, 3]}),
        (models.TOTAL, False, {"x": [-1, 5], "scale": [1], "y": [1]}),
        (models.DENSE.replace("batch", "2"), False, {"x": [2, 5], "y": [2, 3]}),
    ],
    ids=["flat output", "rows that mix", "scalars", "fixed sizes"],
)
def test_only_independent_rows_are_batched(tmp_path, shipped, graph, most, shapes):
    _, config, version = shipped(models.compile_graph(tmp_path, graph, targets=["onnx"]))
    assert (bool(config.max_batch_size), config.HasField("dynamic_batching")) == (most, most)
    assert client_shapes(config) == shapes
    plain_session(version, config)


def test_a_graph_that_checks_its_own_ids_is_not_batched(compiled_tower, shipped):
    done, config, version = shipped(compiled_tower / "artifact", target="onnx")
    assert (done.backend, done.batching, config.HasField("dynamic_batching")) == (
        "onnxruntime",
        "none",
        False,
    )
    session, batch = plain_session(version, config), tower_batch(3)
    np.testing.assert_allclose(session.run(None, batch)[0], tower_logits(batch), atol=1e-5)
    for wrong in (-1, 50):
        with pytest.raises(Exception, match="out of data bounds"):
            session.run(None, batch | {"user": np.array([0, wrong, 1])})


def test_native_kernels_go_to_python_with_the_models_own_shapes(compiled_tower, shipped):
    done, config, version = shipped(compiled_tower / "artifact")
    assert (done.backend, done.batching, "native kernels" in done.reason) == ("python", "tensorsmith", True)
    assert client_shapes(config) == {"user": [-1], "history": [-1, -1], "dense": [-1, 5], "logits": [-1, 3]}
    manifest = read_manifest(version / "artifact")
    manifest.verify(version / "artifact", manifest.files)
    assert list(manifest.targets) == ["cpu"] and not (version / "artifact/onnx").exists()
    with tensorsmith.load(version / "artifact") as engine:
        np.testing.assert_allclose(
            engine.run(tower_batch(3))["logits"], tower_logits(tower_batch(3)), atol=1e-5
        )


def test_table_files_are_hashed_and_shipped(tmp_path, shipped):
    artifact = tensorsmith.compile(write_tiered(tmp_path / "source"), tmp_path / "artifact")
    done, _, version = shipped(artifact)
    assert "their own files" in done.reason
    with tensorsmith.load(version / "artifact") as engine:
        found = engine.run(skewed_batch(9))["logits"]
    np.testing.assert_allclose(found, tower_logits(skewed_batch(9), large_weights()), atol=1e-4)
    table = artifact / "cpu" / read_manifest(artifact).targets["cpu"].table_files[0].file
    table.write_bytes(table.read_bytes()[::-1])
    with pytest.raises(ArtifactError, match="was altered"):
        shipped(artifact)


def test_wrapped_requests_are_gathered_by_triton(compiled_tower, shipped):
    _, config, _ = shipped(compiled_tower / "artifact", wrap=True)
    assert config.HasField("dynamic_batching") and all(each.allow_ragged_batch for each in config.input)
    assert client_shapes(config)["history"] == [-1, -1, -1]


def test_a_decoder_is_decoupled(compiled_decoder, shipped):
    with pytest.raises(InputError, match="for no decoder"):
        shipped(compiled_decoder[1], wrap=True)
    done, config, version = shipped(compiled_decoder[1], target="onnx")
    assert done.backend == "python" and config.model_transaction_policy.decoupled
    assert (config.input[0].name, config.input[0].data_type) == ("text_input", schema.TYPE_STRING)
    assert (version / "artifact/tokenizer.json").exists()


def test_adapters_need_our_runtime_on_any_target(tmp_path, shipped):
    artifact = models.compile_adapted_tower(tmp_path / "source")
    with pytest.raises(InputError, match="cannot run this engine, since the adapters' store"):
        shipped(artifact, target="onnx", backend="onnxruntime")
    assert shipped(artifact, target="onnx")[0].backend == "python"


GUARDED = {
    "counts a negative id from the end": (
        "g (int64[batch] x) => (float[batch] y) { y = Gather(w, x) }",
        {"w": normal(9)},
    ),
    "agree on the axis 'width'": (
        "g (float[batch, width] a, float[batch, width] b) => (float[batch, width] y) { y = Mul(a, b) }",
        {},
    ),
    "round and saturate": (
        "g (float[batch, 5] x) => (float[batch, 5] y) { q = QuantizeLinear(x, s) y = DequantizeLinear(q, s) }",
        {"s": np.array(0.1, np.float32)},
    ),
}


@pytest.mark.parametrize("words", GUARDED)
def test_our_guards_keep_a_graph_on_python_unless_they_are_waived(tmp_path, shipped, words):
    artifact = models.compile_graph(tmp_path, *GUARDED[words], targets=["onnx"])
    done = shipped(artifact)[0]
    assert done.backend == "python" and words in done.reason
    done = shipped(artifact, backend="onnxruntime", name="waived")[0]
    assert done.backend == "onnxruntime" and any(words in note for note in done.notes)


def test_offsets_and_limited_axes_keep_a_graph_on_python(dense, compiled_tower, tmp_path, shipped):
    def with_bags(manifest):
        user, history, rest = manifest.signature.inputs
        flat = replace(history, shape=("ids",), batch_axis=None, offsets="user")
        return replace(manifest, signature=replace(manifest.signature, inputs=(user, flat, rest)))

    def limited(manifest):
        axes = {"batch": replace(manifest.signature.axes["batch"], lowest=2)}
        return replace(manifest, signature=replace(manifest.signature, axes=axes))

    for name, artifact, change, words in (
        ("bags", compiled_tower / "artifact", with_bags, "does not check 'user'"),
        ("limited", dense, limited, "only for some sizes"),
    ):
        copy = models.rewrite(shutil.copytree(artifact, tmp_path / name), change)
        done, config, _ = shipped(copy, target="onnx", name=name)
        assert (done.backend, config.max_batch_size, words in done.reason) == ("python", 0, True)


def test_one_plan_goes_to_tensorrt_within_its_profile(dense, tmp_path, shipped):
    done, config, version = shipped(
        as_gpu_target(dense, tmp_path, "tensorrt", plans("sm89")), allow_unvalidated=True
    )
    assert (done.backend, kind(config), config.max_batch_size) == ("tensorrt", "KIND_GPU", 29)
    assert sorted(path.name for path in version.iterdir()) == ["model.plan", "tensorsmith.json"]


def test_each_gpu_gets_its_own_plan(dense, tmp_path, shipped):
    artifact = as_gpu_target(dense, tmp_path, "tensorrt", plans("sm80", "sm120"))
    _, config, version = shipped(artifact, allow_unvalidated=True)
    found = {key: (version / file).read_text() for key, file in config.cc_model_filenames.items()}
    assert found == {"8.0": "sm80", "12.0": "sm120"}


def test_cuda_runs_as_it_was_validated(dense, tmp_path, shipped):
    done, config, _ = shipped(
        as_gpu_target(dense, tmp_path, "cuda", GpuRecord("fp16")), allow_unvalidated=True
    )
    (cuda,) = config.optimization.execution_accelerators.gpu_execution_accelerator
    assert (done.backend, kind(config), config.optimization.graph.level) == ("onnxruntime", "KIND_GPU", 2)
    assert (cuda.name, dict(cuda.parameters)) == ("cuda", {"use_tf32": "0"})


@pytest.mark.parametrize(
    ("gpu", "words"),
    [
        (plans("sm89", flavour=RTX), "cannot load a plan of tensorrt-rtx"),
        (plans("sm89", unread=["x"]), "lacks the input 'x'"),
        (plans("sm89", id_checks=[IdCheck("t", 9, "x", False)]), "a GPU answers an id"),
    ],
)
def test_plans_that_need_our_runtime(dense, tmp_path, shipped, gpu, words):
    done, config, _ = shipped(as_gpu_target(dense, tmp_path, "tensorrt", gpu), allow_unvalidated=True)
    assert (done.backend, kind(config), words in done.reason) == ("python", "KIND_MODEL", True)


def test_ids_and_host_tables_keep_a_gpu_on_python(dense, compiled_tower, tmp_path, shipped):
    with_ids = as_gpu_target(compiled_tower / "artifact", tmp_path / "a", "cuda", GpuRecord("fp16"))
    assert "a GPU answers an id" in shipped(with_ids, allow_unvalidated=True)[0].reason
    host = HostRecord(replace(read_manifest(dense).targets["onnx"], model="cuda/model.onnx"), [])
    hosted = as_gpu_target(dense, tmp_path / "b", "cuda", GpuRecord("fp16"), host=host)
    with pytest.raises(InputError, match="on the host"):
        shipped(hosted, allow_unvalidated=True, backend="onnxruntime")


def test_refusals(dense, tmp_path, shipped):
    with pytest.raises(ArtifactError, match="no plan yet"):
        shipped(as_gpu_target(dense, tmp_path, "tensorrt", plans()), allow_unvalidated=True)
    with pytest.raises(InputError, match="runs on the onnxruntime or python backend"):
        shipped(dense, backend="tensorrt")


def test_any_text_stays_text(tmp_path, shipped):
    text = 'a"} \\ é\n\t#0\x7f'
    config = text_format.Parse(pbtxt.render({"name": text}), schema.ModelConfig())
    assert config == schema.ModelConfig(name=text)
    model = parse(models.DENSE, w=models.WEIGHT)
    model.graph.input[0].name = model.graph.node[0].input[0] = 'x" } é'
    artifact = tensorsmith.compile(write_recipe(tmp_path, model), tmp_path / "artifact")
    assert [each.name for each in shipped(artifact)[1].input] == ['x" } é']
