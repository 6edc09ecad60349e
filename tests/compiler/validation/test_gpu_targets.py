"""Compiles for GPU targets. With no plan, `tensorrt` keeps its graph and needs no builder."""

import json

import numpy as np
import pytest
from safetensors.numpy import save_file

import tensorsmith
from tensorsmith.artifact.manifest import read_manifest
from tensorsmith.compiler import ranges
from tensorsmith.compiler.report import tables
from tensorsmith.compiler.validation import batches
from tensorsmith.compiler.validation.again import validate_again
from tensorsmith.errors import GateError, TensorsmithError
from tensorsmith.graph import files
from tensorsmith.progress import Progress
from tensorsmith.runtime.executors import tensorrt
from tensorsmith.runtime.executors.emulated import open_emulated
from tensorsmith.targets.tensorrt import lowering
from tests.halves import computes_in
from tests.onnx_files import normal, parse
from tests.sources import write_model
from tests.towers import read_json, tower_batch, tower_weights, write_recipe, write_tower

GPU = {"tensorrt": {"gpus": []}}
BOTH = {"cpu": {}, **GPU}
NORMED = """
net (float[batch, 6] x) => (float[batch, 3] y) {
    a = MatMul(x, first)
    b = Relu(a)
    c = MatMul(b, second)
    d = LayerNormalization(c, scale)
    y = MatMul(d, head)
}
"""
GATED = NORMED.replace("b = Relu(a)", "b = Mul(a, a) r = Tanh(b) s = Div(b, big) e = Add(r, s)").replace(
    "(b, second)", "(e, second)"
)
LOOPED = NORMED.replace(
    "c = MatMul(b, second)",
    """two = Constant<value = int64 {2}>() yes = Constant<value = bool {1}>()
    c = Loop(two, yes, b) <body = turn (int64 i, bool go, float[batch, 9] h) => (bool on, float[batch, 9] out) {
        on = Identity(go)
        out = MatMul(h, second)
    }>""",
)
BRANCHED = NORMED.replace(
    "c = MatMul(b, second)",
    """top = ReduceMax<keepdims = 0>(b) low = ReduceMin<keepdims = 0>(b) varies = Greater(top, low)
    c = If(varies) <
        then_branch = one () => (float[batch, 9] out) { out = MatMul(b, second) },
        else_branch = other () => (float[batch, 9] same) { same = Neg(b) }>""",
)


def compiled(recipe):
    out = tensorsmith.compile(recipe, recipe.parent / "out")
    return out, read_json(out / "validation.json")["targets"]


def normed(folder, graph=NORMED, first=1.0, second=1.0, **sections):
    rng = np.random.default_rng(0)
    sizes = {"first": ((6, 9), first), "second": ((9, 9), second), "scale": (9, 1), "head": ((9, 3), 1)}
    weights = {name: (rng.normal(size=shape) * by).astype(np.float32) for name, (shape, by) in sizes.items()}
    if "big" in graph:
        weights["big"] = np.array(3e4, np.float32)
    return write_recipe(folder, parse(graph, **weights), targets=GPU, **sections)


def products(out):
    model = files.load(out / "tensorrt/model.onnx")
    return sorted(computes_in(model, "MatMul") + computes_in(model, "Gemm"))


def notes(out):
    return " ".join(read_manifest(out).targets["tensorrt"].gpu.notes)


@pytest.fixture(autouse=True)
def gpu(monkeypatch):
    """There is none. Call it to have one, which is the CPU adding `error` to every answer."""
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")

    def plug_in(error=0.0):
        def open_executor(folder, target):
            executor = open_emulated(folder, target, 1)
            run = executor.run
            executor.run = lambda batch: {key: each + np.float32(error) for key, each in run(batch).items()}
            executor.stats = lambda: {"vector_path": None, "gpu": "Test <card>", "gpu_architecture": "sm89"}
            return executor

        monkeypatch.setattr(tensorrt, "TensorRtExecutor", open_executor)

    return plug_in


@pytest.fixture(autouse=True)
def quick_timing(monkeypatch):
    measure = batches.measure
    monkeypatch.setattr(batches, "measure", lambda *given, **_: measure(*given, seconds=0.01, most_runs=20))


def test_a_gpu_target_is_not_executed_and_has_the_figures_of_its_graph(tmp_path):
    out, records = compiled(write_tower(tmp_path, targets=BOTH, validate={"max_latency_ms": 1e4}))
    record, on_cpu = records["tensorrt"], records["tensorrt"]["on_cpu"]
    assert (record["status"], record["latency"], record["figures"]) == ("not executed", None, {})
    assert [(gate["gate"], gate["passed"]) for gate in record["gates"]] == [("max_latency_ms", None)]
    assert (on_cpu["status"], on_cpu["latency"]) == ("passed", None)
    assert 1e-4 < on_cpu["figures"]["logits"]["abs_error"]["value"] < 1e-2
    assert [gate["gate"] for gate in on_cpu["gates"]] == ["min_cosine", "max_relative_error"]
    assert records["cpu"]["gates"][0]["gate"] == "max_abs_error"
    page = (out / "report.html").read_text()
    for words in (">not executed</td>", "not judged", "tensorrt (graph on CPU)", "Computes in fp16"):
        assert words in page


def test_only_a_gpu_changes_the_status(tmp_path, gpu, monkeypatch):
    out, before = compiled(write_tower(tmp_path, targets=BOTH))

    def validate(target=None):
        manifest, shown = validate_again(out, None, None, target, Progress())
        lines = " ".join(tables.remarks(manifest, shown))
        return shown["targets"], read_json(out / "validation.json")["targets"], lines

    shown, kept, lines = validate()
    assert {name: each["status"] for name, each in shown.items()} == {
        "cpu": "passed",
        "tensorrt": "not executed",
    }
    assert kept["tensorrt"] == before["tensorrt"]
    assert "tensorrt was not executed" in lines
    with pytest.raises(TensorsmithError, match="can run here: cpu"):
        validate("tensorrt")

    real = tensorrt.TensorRtExecutor
    gpu()
    _, on_gpu, _ = validate()
    monkeypatch.setattr(tensorrt, "TensorRtExecutor", real)
    assert (on_gpu["tensorrt"]["status"], on_gpu["tensorrt"]["machine"]["gpu"]) == ("passed", "Test <card>")
    assert on_gpu["tensorrt"]["on_cpu"] == before["tensorrt"]["on_cpu"]
    assert on_gpu["cpu"]["gates"][0]["gate"] == "max_abs_error"
    assert "Test &lt;card&gt;, sm89" in (out / "report.html").read_text()
    assert validate()[1]["tensorrt"] == on_gpu["tensorrt"]


def test_a_compile_beside_a_gpu_runs_the_engine_too(tmp_path, gpu):
    gpu()
    record = compiled(write_tower(tmp_path, targets=GPU))[1]["tensorrt"]
    assert (record["status"], record["on_cpu"]["status"]) == ("passed", "passed")
    assert record["latency"]["p50_ms"] > 0
    gpu(error=1)
    with pytest.raises(GateError, match="The GPU computes otherwise"):
        compiled(tmp_path / "recipe.yaml")


@pytest.mark.parametrize(
    ("model", "expected", "words"),
    [
        ({}, [16, 16, 16], "Computes in fp16"),
        ({"first": 100, "second": 300}, [16, 16, 32], "Kept in fp32 where activations reach"),
        ({"graph": GATED, "first": 100}, [16, 16, 16], "arithmetic is kept in fp32 where"),
        ({"graph": BRANCHED, "first": 100, "second": 300}, [16, 16, 32], "where activations reach"),
        ({"graph": LOOPED, "second": 300}, [16, 16, 32], "Kept in fp32 where activations reach"),
    ],
)
def test_what_would_overflow_is_kept_wide_and_reported(tmp_path, model, expected, words):
    out, _ = compiled(normed(tmp_path, **model))
    assert products(out) == expected
    assert words in notes(out)


def test_one_large_raw_feature_in_the_data_keeps_the_first_layer_wide(tmp_path):
    batch = tower_batch(5000)
    batch["dense"][3333, 2] = 1e6
    np.savez(tmp_path / "data.npz", **batch)
    out, _ = compiled(write_tower(tmp_path, targets=GPU, data={"validation": "data.npz", "samples": 5000}))
    assert "reach 1e+06" in notes(out)
    assert 16 in products(out)


def test_an_overflow_that_was_not_foreseen_fails_the_compile(tmp_path, monkeypatch):
    monkeypatch.setattr(ranges, "HEADROOM", 1e-9)
    with pytest.raises(GateError, match=r"(?s)NaN.*Computing in fp16 did the harm.*compute: fp32"):
        compiled(normed(tmp_path, first=100, second=300))
    assert not (tmp_path / "out").exists()


def test_a_failure_is_traced_to_quantization_or_to_fp16(tmp_path):
    gate = {"max_abs_error": 1e-4}
    with pytest.raises(GateError, match="Computing in fp16 did the harm"):
        compiled(write_tower(tmp_path, targets=BOTH, validate=gate))
    compiled(write_tower(tmp_path, targets={"tensorrt": {"gpus": [], "compute": "fp32"}}, validate=gate))
    passes = {"quantize_tables": {"default": "int2"}}
    with pytest.raises(GateError, match="quantize_tables did the harm"):
        compiled(write_tower(tmp_path, targets=GPU, passes=passes, validate={"min_cosine": 0.9999}))


def test_a_wrong_lowering_fails_the_compile(tmp_path, monkeypatch):
    lower_with = lowering.lower_with

    def wrongly(*arguments):
        model = lower_with(*arguments)
        next(node for node in model.graph if node.op_type == "Tanh").op_type = "Sigmoid"
        return model

    monkeypatch.setattr(lowering, "lower_with", wrongly)
    with pytest.raises(GateError, match="The lowering for tensorrt did the harm, and not fp16"):
        compiled(write_tower(tmp_path, tower_weights(), targets=GPU))


def test_a_paged_decoder_s_graph_is_run_with_its_adapters(compiled_decoder, tmp_path):
    from tests.lora import save_adapter

    model, artifact = compiled_decoder
    save_adapter(model, tmp_path / "legal")
    (tmp_path / "recipe.yaml").write_text(
        f"{{name: tiny, model: {{hf: {artifact.parent / 'model'}}}, adapters: {{lora: {{legal: ./legal}}}},"
        "passes: {page_kv: {block_size: 8, blocks: 8}}, targets: {tensorrt: {gpus: []}}}"
    )
    out, records = compiled(tmp_path / "recipe.yaml")
    on_cpu = records["tensorrt"]["on_cpu"]
    assert [each["status"] for each in (on_cpu["adapters"]["legal"], on_cpu["mixed_batch"])] == ["passed"] * 2
    assert all(1e-8 < each["kl"]["value"] < 1e-3 for each in on_cpu["figures"].values())
    assert set(on_cpu["figures"]) == {"logits", "logits (decode)"}
    assert "Adapter legal" in (out / "report.html").read_text()


def test_a_router_stays_in_float32_and_so_chooses_as_its_module_does(tmp_path):
    """The two heads' scores differ by less than fp16 can tell."""
    init = (
        "torch.manual_seed(0)\nself.segment = nn.Embedding(40, 2)\n"
        "self.segment.weight.data = 1 + 1e-4 * torch.tensor([[0, 1], [1, 0]]).repeat(20, 1)"
    )
    write_model(tmp_path / "router", {}, init, "return self.segment(user)", arguments="user")
    for rank, name in enumerate("ab", 2):
        (tmp_path / name).mkdir()
        tensors = {"second.lora_A.weight": normal(rank, 45) / 4, "second.lora_B.weight": normal(33, rank) / 4}
        save_file(tensors, tmp_path / name / "adapter_model.safetensors")
        config = {"peft_type": "LORA", "r": rank, "lora_alpha": rank, "target_modules": ["second"]}
        (tmp_path / name / "adapter_config.json").write_text(json.dumps(config))
    adapters = {"lora": {"a": "a", "b": "b"}, "router": {"torch": "router/model.py:build"}}
    out, records = compiled(write_tower(tmp_path, adapters=adapters, targets=["cuda"]))
    on_cpu = records["cuda"]["on_cpu"]
    assert [gate["value"] for gate in on_cpu["gates"] if gate["output"] == "adapter"] == [1]
    assert all(each["routed_share"] > 0.3 for each in on_cpu["adapters"].values())
    assert "cuda: The router is kept in fp32" in (out / "report.html").read_text()
