import numpy as np
import onnx_ir as ir
import pytest

import tensorsmith
from tensorsmith.compiler.recipe import GatesSection
from tensorsmith.compiler.validation.gates import Judge
from tensorsmith.compiler.validation.limits import check_limits
from tensorsmith.compiler.validation.reference import Case, Probe
from tensorsmith.passes.fuse import Fuse
from tensorsmith.signature import Signature, TensorSpec
from tests.onnx_files import normal, parse
from tests.towers import (
    contents,
    read_json,
    tower_batch,
    tower_logits,
    tower_weights,
    write_recipe,
    write_tower,
)

INT4 = {"quantize": {"weights": "int4"}}


def labelled(folder, rows=600):
    batch = tower_batch(rows)
    np.savez(folder / "data.npz", **batch, label=tower_logits(batch).argmax(1))
    return {"validation": "data.npz"}


@pytest.mark.parametrize(
    ("gate", "loose", "tight"),
    [
        ("max_abs_error", 1, 0.01),
        ("min_cosine", 0.9, 0.9999),
        ("max_kl", 0.1, 1e-5),
        ("min_top1_agreement", 0.7, 0.999),
        ("max_metric_drop", 0.3, 0.001),
        ("max_latency_ms", 1e4, 1e-6),
    ],
)
def test_each_gate_passes_and_fails(tmp_path, gate, loose, tight):
    def compile_with(limit):
        gates = {"max_abs_error": 1, gate: limit, "metric": "accuracy"}
        recipe = write_tower(tmp_path, data=labelled(tmp_path), passes=INT4, validate=gates)
        return tensorsmith.compile(recipe, tmp_path / "out")

    out = compile_with(loose)
    record = next(
        g for g in read_json(out / "validation.json")["targets"]["cpu"]["gates"] if g["gate"] == gate
    )
    assert record["passed"]
    assert record["interval"][0] <= record["value"] <= record["interval"][1]

    before = contents(out)
    with pytest.raises(tensorsmith.GateError, match=gate) as failure:
        compile_with(tight)
    assert contents(out) == before
    assert str(failure.value.report) in str(failure.value)
    assert gate in failure.value.report.read_text()


def test_the_recorded_figures_are_those_of_the_engine_on_disk(tmp_path):
    recipe = write_tower(tmp_path, data=labelled(tmp_path), passes=INT4, validate={"min_cosine": 0.9})
    out = tensorsmith.compile(recipe, tmp_path / "out")
    batch = tower_batch(600)
    error = np.abs(tensorsmith.load(out).run(batch)["logits"] - tower_logits(batch)).max()
    record = read_json(out / "validation.json")["targets"]["cpu"]
    assert record["figures"]["logits"]["abs_error"]["value"] == pytest.approx(error, rel=1e-4)
    assert [gate["gate"] for gate in record["gates"]] == ["min_cosine"]


def test_the_harmful_table_is_named_and_the_advice_works(tmp_path):
    def compile_with(tables):
        passes = {"quantize_tables": {"default": "int8", "tables": tables}, "quantize": {"weights": "fp16"}}
        tensorsmith.compile(
            write_tower(tmp_path, passes=passes, validate={"min_cosine": 0.99}), tmp_path / "out"
        )

    advice = r"pass quantize_tables did the harm, in the table 'films' \(int2\).*\{\"films\": int4\}"
    with pytest.raises(tensorsmith.GateError, match=advice):
        compile_with({"films": "int2"})
    compile_with({"films": "int4"})


@pytest.mark.parametrize("culprit", [0, 6, 10])
def test_the_harmful_layer_among_many_is_named_and_the_advice_works(tmp_path, culprit):
    weights = {f"w{i}": np.linalg.qr(normal(32, 32, i + 1)[..., 0])[0] for i in range(11)}
    # Its first input is always zero, so the huge weights on it do nothing but ruin their block's scale.
    weights[f"w{culprit}"][:, 0] = 500
    steps = " ".join(f"m{i} = Mul(x{i}, keep) x{i + 1} = Gemm<transB = 1>(m{i}, w{i})" for i in range(11))
    keep = (np.arange(32) > 0).astype(np.float32)
    model = parse(f"g (float[batch, 32] x0) => (float[batch, 32] x11) {{ {steps} }}", keep=keep, **weights)
    with pytest.raises(
        tensorsmith.GateError, match=rf"pass quantize did the harm, in the layer 'w{culprit}' .*skip"
    ):
        tensorsmith.compile(write_recipe(tmp_path, model, passes={"quantize": {}}), tmp_path / "out")
    tensorsmith.compile(
        write_recipe(tmp_path, model, passes={"quantize": {"skip": [f"w{culprit}"]}}), tmp_path / "out"
    )


def test_the_default_gates_catch_a_slightly_wrong_fusion(tmp_path, monkeypatch):
    def nudge_the_bias(self, model):
        bias = model.graph.initializers["bias"]
        bias.const_value = ir.Tensor(bias.const_value.numpy() + np.float32(0.002))

    monkeypatch.setattr(Fuse, "rewrite", nudge_the_bias)
    with pytest.raises(
        tensorsmith.GateError, match=r"(?s)default gate max_abs_error.*The pass fuse did the harm"
    ):
        tensorsmith.compile(write_tower(tmp_path), tmp_path / "out")


def test_an_offset_common_to_all_outputs_does_not_hide_the_harm(tmp_path):
    graph = "g (int64[batch] ids) => (float[batch, 64] y) { rows = Gather(table, ids) y = Add(rows, offset) }"
    model = parse(graph, table=normal(99, 64), offset=np.float32(50))
    with pytest.raises(tensorsmith.GateError, match="max_relative_error"):
        tensorsmith.compile(
            write_recipe(tmp_path, model, passes={"quantize_tables": {"default": "int2"}}), tmp_path / "o"
        )


def test_nan_never_passes(tmp_path):
    weights = tower_weights()
    weights["head"][1, 1] = np.nan
    with pytest.raises(tensorsmith.GateError, match="NaN never passes"):
        tensorsmith.compile(
            write_tower(tmp_path, weights, validate={"min_top1_agreement": 0}), tmp_path / "out"
        )


def test_a_model_that_needs_positive_inputs_is_validated_on_them(tmp_path):
    model = parse("g (float[batch, 4] x) => (float[batch, 4] y) { y = Log(x) }")
    out = tensorsmith.compile(write_recipe(tmp_path, model), tmp_path / "out")
    assert read_json(out / "validation.json")["targets"]["cpu"]["data"]["synthetic"] is True
    assert "synthetic" in (out / "report.html").read_text()


def test_quantization_is_blamed_even_for_a_gate_that_float_noise_would_fail(tmp_path):
    recipe = write_tower(tmp_path, passes=INT4, validate={"max_abs_error": 1e-9})
    with pytest.raises(
        tensorsmith.GateError, match=r"(?s)pass quantize did the harm.*tighter than float noise"
    ):
        tensorsmith.compile(recipe, tmp_path / "out")


def test_harm_from_two_passes_is_named_at_once_and_the_advice_works(tmp_path):
    def compile_with(films, second):
        passes = {
            "quantize_tables": {"default": "fp16", "tables": {"films": films}},
            "quantize": {"weights": "fp16", "layers": {"second": second}},
        }
        recipe = write_tower(tmp_path, passes=passes, validate={"min_cosine": 0.9999})
        tensorsmith.compile(recipe, tmp_path / "out")

    both = (
        r"quantize_tables did the harm, in the table 'films'.*quantize also did harm, in the layer 'second'"
    )
    with pytest.raises(tensorsmith.GateError, match=rf"(?s){both}.*With these in fp32, the gates pass"):
        compile_with("int2", "int4")
    compile_with("fp32", "fp32")


@pytest.mark.parametrize("fill", [-1e4, -1e9, np.finfo(np.float32).min, -np.inf])
@pytest.mark.parametrize("lossy", [False, True])
def test_masked_scores_do_not_hide_an_error_in_the_others(fill, lossy):
    scores, hidden = normal(20, 9), np.arange(9) < 3
    signature = Signature((), (TensorSpec("y", "float32", ("batch", 9), batch_axis=0),))
    case = Case({}, {"y": np.where(hidden, np.float32(fill), scores)})

    def failures(error):
        answer = {"y": np.where(hidden, np.float32(fill), scores + error * normal(9, 20).T)}
        at_limits = check_limits(lambda inputs: answer, [Probe({}, case)], 0.0)
        return bool(Judge(GatesSection(), signature, lossy).judge([case], [answer]).failures), bool(at_limits)

    assert failures(1e-6) == (False, False)
    assert failures(0.5 if lossy else 0.01) == (True, True)


@pytest.mark.parametrize(("flipped", "passes"), [(1, True), (30, False)])
def test_float_noise_may_decide_a_rare_tie_in_an_integer_output(flipped, passes):
    signature = Signature((), (TensorSpec("best", "int64", ("batch",), batch_axis=0),))
    case = Case({}, {"best": np.arange(10_000) % 7})
    answer = {"best": case.expected["best"] + (np.arange(10_000) < flipped)}
    assert (not Judge(GatesSection(), signature, lossy=False).judge([case], [answer]).failures) == passes
    assert (not check_limits(lambda inputs: answer, [Probe({}, case)], 0.0)) == passes


@pytest.mark.parametrize("gates", [{}, {"max_kl": 0.1, "min_top1_agreement": 0.9}])
@pytest.mark.parametrize("dtype", ["float32", "int64"])
def test_outputs_without_elements_agree(gates, dtype):
    signature = Signature((), (TensorSpec("y", dtype, ("batch", "found"), batch_axis=0),))
    answer = {"y": np.zeros((4, 0), dtype)}
    judgement = Judge(GatesSection(**gates), signature, lossy=True).judge([Case({}, answer)], [answer])
    assert judgement.verdicts
    assert not judgement.failures


def test_an_output_that_no_gate_reads_is_reported_and_not_blamed(tmp_path):
    graph = """g (float[batch, 64] x, float[batch, 64] z) => (float[batch, 9] logits, float[batch, 7] side) {
        logits = Gemm<transB = 1>(x, read)  side = Gemm<transB = 1>(z, unread) }"""
    model = parse(graph, read=normal(9, 64), unread=normal(7, 64))

    def compile_with(limit):
        passes = {"quantize": {"layers": {"unread": "int4"}}}
        recipe = write_recipe(tmp_path, model, passes=passes, validate={"max_kl": limit})
        return tensorsmith.compile(recipe, tmp_path / "out")

    assert "No gate reads the output &#x27;side&#x27;" in (compile_with(0.1) / "report.html").read_text()
    with pytest.raises(
        tensorsmith.GateError, match=r"(?s)in the layer 'read' \(int8\).*With it in fp32, the gates pass"
    ):
        compile_with(1e-6)
