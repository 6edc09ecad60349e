"""Calibration goes through any graph a segment at a time."""

import numpy as np
import onnx_ir as ir
import pytest

from tensorsmith.compiler.calibration import stream
from tensorsmith.compiler.calibration.segments import cut
from tensorsmith.compiler.trial import trial_engine
from tensorsmith.dialect import linear
from tensorsmith.errors import DataError
from tensorsmith.passes import quantize
from tensorsmith.passes.recognise import Recognise
from tests.graphs import Sketch, run_standard
from tests.narrowing import correlated, dense, error, narrow
from tests.onnx_files import normal, parse

SEEN = [{"x": correlated(rows, 70, seed=rows)} for rows in (500, 0, 1, 777)]
UNSEEN = {"x": correlated(200, 70)}


def deep(blocks=3):
    g = Sketch()
    x = g.input("x", ["batch", 70])
    for n in range(blocks):
        hidden = dense(g, x, f"{n}.up", normal(90 + n, 70) / 12, activation="relu")
        x = dense(g, hidden, f"{n}.down", normal(70, 90 + n) / 9, residual=x)
    return g.finish(y=x)


def loss(model, narrowed):
    return error(run_standard(narrowed, UNSEEN)["y"], run_standard(model, UNSEEN)["y"])


def weights(model):
    return [value.const_value.numpy().tobytes() for value in model.graph.initializers.values()]


def test_later_layers_make_up_for_earlier_ones(tmp_path):
    """A wide layer after a narrow one undoes much of its error, which no rounding of either alone can."""
    g = Sketch()
    first = dense(g, g.input("x", ["batch", 70]), "first", normal(99, 70))
    model = g.finish(y=dense(g, first, "second", normal(31, 99)))
    alone, both = (
        narrow(model, "int4", layers={"second": second}, batches=SEEN, scratch=tmp_path)[0]
        for second in ("fp32", "int8")
    )
    assert loss(model, both) < 0.85 * loss(model, alone)


def test_files_and_memory_give_the_same_weights(tmp_path, monkeypatch):
    (tmp_path / "other").mkdir()
    held, narrowing = narrow(deep(), "int4", batches=SEEN, scratch=tmp_path / "other")
    assert "Method for 6 of the int4 linear layers: gptq" in narrowing.log.notes
    assert loss(deep(), held) < 0.5 * loss(deep(), narrow(deep(), "int4")[0])
    monkeypatch.setattr(stream, "RESIDENT_BYTES", 0)
    assert weights(narrow(deep(), "int4", batches=SEEN, scratch=tmp_path)[0]) == weights(held)
    assert [path.name for path in tmp_path.rglob("*")] == ["other"]


def test_each_node_runs_once_and_few_values_are_live():
    graph = deep(8).graph
    segments = cut(graph, [[linear.read(node).x] for node in graph])
    assert [node for segment in segments for node in segment.nodes] == list(graph)[:-1]
    live = {"x"}
    for segment in segments:
        live |= {value.name for value in segment.outputs}
        assert len(live) <= 3
        live -= set(segment.spent)
    assert not live


def test_the_cache_tells_plans_apart(tmp_path):
    plans = [{}, {"method": "awq"}, {"block_size": 16}, {"layers": {"0.up": "int8"}}, {}]
    found = [weights(narrow(deep(1), "int4", batches=SEEN, scratch=tmp_path, **plan)[0]) for plan in plans]
    assert [each == found[0] for each in found] == [True, False, False, False, True]


@pytest.mark.parametrize("batches", [None, SEEN], ids=["search", "gptq"])
def test_blame_reuses_what_was_encoded(tmp_path, monkeypatch, batches):
    model = deep(1)
    whole, narrowing = narrow(model, "int4", batches=batches, scratch=tmp_path)
    monkeypatch.delattr(quantize, "encode")
    part = narrowing.restricted(["0.down"])(model).model
    assert [linear.read(node).format for node in part.graph] == ["fp32", "int4"]
    assert len(set(weights(part)) - set(weights(whole))) == 1


def test_nan_names_the_layer(tmp_path):
    g = Sketch()
    first = dense(g, g.input("x", ["batch", 70]), "first", normal(9, 70))
    model = g.finish(y=dense(g, g.Sqrt(first), "second", normal(3, 9)))
    with pytest.raises(DataError, match="NaN or infinity at the input of second"):
        narrow(model, "int4", batches=SEEN, scratch=tmp_path)


def test_sequences_branches_scalars_and_shared_weights_cross_segments(tmp_path):
    text = """g (float[n, 70] x) => (float[n, 70] y) {
        pair = SequenceConstruct(x, x) total = ReduceSum<keepdims = 0>(x) flag = Equal(total, total)
        a = MatMul(x, w) zero = Constant<value_int = 0>() again = SequenceAt(pair, zero)
        b = If(flag) <then_branch = t () => (float[n, 70] o) { o = Add(a, again) },
                      else_branch = e () => (float[n, 70] p) { p = Neg(a) }>
        c = MatMul(b, v) d = MatMul(c, w) once_more = SequenceAt(pair, zero) f = Where(flag, d, once_more)
        y = MatMul(f, u) }"""
    proto = parse(text, **dict(zip("wvu", normal(3, 70, 70) / 8, strict=True)))
    model = Recognise(from_onnx=True)(ir.from_proto(proto)).model
    narrowed, narrowing = narrow(model, "int4", batches=SEEN, scratch=tmp_path)
    assert "Method for 3 of the int4 linear layers: gptq" in narrowing.log.notes
    assert loss(model, narrowed) < 0.6 * loss(model, narrow(model, "int4")[0])


def test_the_log_names_layers_that_got_another_method(tmp_path):
    g = Sketch()
    x = g.input("x", ["batch", 70])
    pooled = dense(g, g.ReduceSum(x, g.ints(0)), "pooled", normal(9, 70))
    model = g.finish(a=pooled, b=g.Einsum(x, g.named("w", normal(70, 9)), equation="bi,io->bo"))
    notes = narrow(model, "int4", method="gptq", batches=SEEN, scratch=tmp_path)[1].log.notes
    assert "linear layers: search" in notes[0] and "gave pooled under 16 usable rows" in notes[0]
    assert "other products: search" in notes[1]


@pytest.mark.parametrize("method", ["smooth", "awq", "gptq"])
def test_input_scales_let_int8_activations_survive_outlying_channels(tmp_path, method):
    loudness = np.where(np.arange(256) % 50 == 7, 300, 1).astype(np.float32)
    weight, seen, x = normal(40, 256) / loudness, normal(200, 256) * loudness, normal(30, 256) * loudness
    g = Sketch()
    model = g.finish(y=dense(g, g.input("x", ["batch", 256]), "a", weight))
    errors = []
    for options in ({"method": method, "batches": [{"x": seen}], "scratch": tmp_path}, {}):
        with trial_engine(narrow(model, "int8", "int8", **options)[0], tmp_path) as engine:
            errors.append(error(engine.run({"x": x})["y"], x @ weight.T))
    assert errors[0] < 0.02 < 0.3 < errors[1]
