import numpy as np
import pytest

from tensorsmith.compiler.trial import trial_engine
from tensorsmith.dialect import linear
from tensorsmith.dialect.linear import Linear, Part
from tensorsmith.dialect.standard import lower
from tensorsmith.graph.files import weight_bytes
from tensorsmith.passes.quantize.plan import WeightPlan
from tests.graphs import Sketch, run_standard
from tests.narrowing import correlated, error, narrow
from tests.onnx_files import normal


def layers(**weights):
    """Layers side by side on one input. Those given the same array share their weight."""
    g = Sketch()
    inputs = next(iter(weights.values())).shape[1]
    x = g.input("x", ["batch", inputs])
    values = {}
    for name, weight in weights.items():
        values[id(weight)] = values.get(id(weight)) or g.named(f"{name}.weight", weight)
    return g.finish(
        **{
            n: linear.write(g, Linear(x, values[id(w)], (Part(n, len(w)),), inputs))
            for n, w in weights.items()
        }
    )


def quantize(model, *plan):
    narrowed, narrowing = narrow(model, *plan)
    return narrowed, narrowing.log


@pytest.fixture(params=["cpu", "onnx"])
def run(request, tmp_path):
    def run(model, x):
        with trial_engine(model, tmp_path, request.param) as engine:
            return engine.run({"x": x})["a"]

    return run


@pytest.mark.parametrize("activations", ["float", "auto", "int8"])
@pytest.mark.parametrize(
    ("format", "limit", "bytes_each"), [("fp16", 4e-4, 2), ("int8", 0.015, 1.03), ("int4", 0.11, 0.58)]
)
def test_error_and_size_with_a_short_last_block(run, format, limit, bytes_each, activations):
    weight, x = normal(45, 301), normal(9, 301)
    model, _ = quantize(layers(a=weight), format, activations)
    assert 0 < error(run(model, x), x @ weight.T) < limit
    assert weight_bytes(model) <= bytes_each * weight.size


@pytest.mark.parametrize("sign", [1, -1])
def test_the_largest_products_do_not_saturate(run, sign):
    weight, x = np.full((5, 256), sign, np.float32), np.array([[1], [-1]], np.float32).repeat(256, 1)
    assert error(run(quantize(layers(a=weight), "int8", "int8")[0], x), x @ weight.T) < 0.02


@pytest.mark.parametrize("format", ["int8", "int4"])
@pytest.mark.parametrize("factor", [1e-12, 1e12])
def test_zero_rows_and_extreme_weights_stay_finite(run, format, factor):
    weight, x = normal(6, 70) * np.float32(factor), normal(4, 70)
    weight[2] = x[1] = 0
    found = run(quantize(layers(a=weight), format, "int8")[0], x)
    assert error(found.astype(np.float64), x.astype(np.float64) @ weight.T) < 0.15
    assert not found[:, 2].any()


def test_a_row_does_not_depend_on_a_loud_neighbour(run):
    model, x = quantize(layers(a=normal(20, 70)), "int8", "int8")[0], normal(3, 70)
    loud = np.concatenate([x, 1e6 * x])
    np.testing.assert_allclose(run(model, loud)[:3], run(model, x), atol=1e-4)


@pytest.mark.parametrize(("format", "value", "reason"), [("fp16", 1e5, "overflows"), ("int8", np.nan, "NaN")])
def test_a_layer_that_does_not_fit_is_kept_wider(format, value, reason):
    weight = normal(4, 20)
    weight[1, 3] = value
    _, log = quantize(layers(a=weight, b=normal(5, 20)), format)
    assert [entry.precision for entry in log.stored] == ["fp32", format]
    assert (log.declined[0].where, reason in log.declined[0].reason) == ("a", True)


def test_skip_beats_names_and_names_beat_globs():
    plan = WeightPlan("int4", skip=["head"], layers={"block.1.q": "fp16", "block.*": "int8", "head*": "int8"})
    names = ["block.1.q", "block.1.k", "head.out", "header", "stem"]
    assert list(map(plan.precision_of, names)) == ["fp16", "int8", "fp32", "int8", "int4"]


def test_a_tied_weight_is_still_stored_once():
    weight = normal(64, 128)
    model, log = quantize(layers(a=weight, b=weight), "int8")
    assert weight_bytes(model) == 64 * 130
    assert [entry.name for entry in log.stored] == ["a + b"]


@pytest.mark.parametrize(("format", "limit"), [("fp16", 1e-3), ("int8", 0.01), ("int4", 0.12)])
def test_convolutions_are_stored_narrow(format, limit):
    g = Sketch()
    model = g.finish(y=g.Conv(g.input("x", [2, 5, 6, 6]), g.named("conv.weight", normal(7, 5, 3, 3))))
    narrowed, log = quantize(model, format)
    feeds = {"x": normal(2, 5, 6, 6)}
    assert 0 < error(run_standard(narrowed, feeds)["y"], run_standard(model, feeds)["y"]) < limit
    assert (log.stored[0].name, log.stored[0].bytes_after <= 7 * 45 * 2) == ("conv", True)


OTHER_READERS = {
    "on the left": ((45, 70), (70, 3), lambda g, x, w: g.MatMul(w, x)),
    "stacked": ((3, 45, 70), (3, 2, 45), lambda g, x, w: g.MatMul(x, w)),
    "reshaped": ((1, 45, 70), (2, 45), lambda g, x, w: g.MatMul(x, g.Reshape(w, g.ints(45, 70)))),
    "einsum": ((45, 70), (2, 45), lambda g, x, w: g.Einsum(x, w, equation="bi,io->bo")),
    "grouped and transposed": ((6, 50, 3, 3), (2, 6, 4, 5), lambda g, x, w: g.ConvTranspose(x, w, group=2)),
    "recurrent": ((1, 120, 40), (1, 2, 40), lambda g, x, w: g.GRU(x, w, w, hidden_size=40)),
    "tied both ways": (
        (45, 70),
        (2, 70),
        lambda g, x, w: g.MatMul(linear.write(g, Linear(x, w, (Part("w", 45),), 70)), w),
    ),
}


@pytest.mark.parametrize(("weight", "shape", "apply"), OTHER_READERS.values(), ids=OTHER_READERS)
def test_weights_of_other_operators_are_stored_narrow_and_once(run, weight, shape, apply):
    g, weight, x = Sketch(), normal(*weight) / 8, normal(*shape)
    model = g.finish(a=apply(g, g.input("x", shape), g.named("w", weight)))
    narrowed, log = quantize(model, "int8")
    assert 0 < error(run(narrowed, x), run_standard(model, {"x": x})["a"]) < 0.03
    assert weight_bytes(narrowed) < 0.27 * weight.nbytes
    assert [entry.name for entry in log.stored] == ["w"]


def test_rotary_frequencies_are_no_layer():
    g = Sketch()
    model = g.finish(a=g.MatMul(g.named("frequencies", normal(1, 64, 1)), g.input("x", [2, 1, 9])))
    assert not quantize(model, "int4")[1].stored


def test_the_standard_definition_adds_no_weights_of_its_own():
    model, _ = quantize(layers(a=normal(3, 4001)), "int4")
    assert weight_bytes(lower(model)) < weight_bytes(model) + 200


@pytest.mark.parametrize("format", ["fp16", "int8", "fp8", "int4"])
@pytest.mark.parametrize("outputs", [45, 700])
def test_the_log_has_each_layers_weight_error(tmp_path, format, outputs):
    weight, eye = normal(outputs, 150), np.eye(150, dtype=np.float32)
    options = {"batches": [{"x": correlated(64, 150)}], "scratch": tmp_path} if format == "int4" else {}
    model, narrowing = narrow(layers(a=weight, b=normal(3, 150)), format, "float", skip=["b"], **options)
    decoded = run_standard(model, {"x": eye})["a"].T
    narrowed, skipped = narrowing.log.stored
    assert narrowed.error == pytest.approx(error(decoded, weight), rel=0.05)
    assert skipped.error is None


def test_a_layer_takes_the_block_size_that_is_named_for_it():
    model = layers(a=normal(8, 256), b=normal(9, 256), c=normal(7, 256))
    narrowed, narrowing = narrow(model, "int4", layers={"c": "fp16"}, block_sizes={"[ac]": 128})
    blocks = {each.name: each.block_size for each in map(linear.read, filter(linear.matches, narrowed.graph))}
    assert blocks == {"a": 128, "b": 32, "c": 0}
    assert [(each.action, each.where) for each in narrowing.log.declined] == [("a block size", "c")]
