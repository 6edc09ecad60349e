import numpy as np
import pytest

from tests.passes.fuse.formulas import norm
from tests.passes.fuse.fusing import USES, Net, fused

KINDS = pytest.mark.parametrize(("name", "centred"), [("LayerNorm", True), ("RMSNorm", False)])


@pytest.mark.parametrize("style", range(4))
@pytest.mark.parametrize("batch", [0, 3])
def test_layer_norm(style, batch):
    g = Net(sizes={"batch": batch})
    y, _ = norm(g, g.fed("x", ["batch", 2, 7]), True, style, axis=2, epsilon=0.3)
    assert fused(g, y=g.Add(g.drawn(1, 1, 7), g.Mul(y, g.drawn(7)))).ops == ["LayerNormalization"]


@pytest.mark.parametrize("style", range(4))
@pytest.mark.parametrize("batch", [0, 3])
def test_rms_norm_leaves_a_shift(style, batch):
    g = Net(sizes={"batch": batch})
    y, _ = norm(g, g.fed("x", ["batch", 2, 7]), False, style, axis=2, epsilon=0.3)
    assert fused(g, y=g.Add(g.Mul(g.drawn(7), y), g.drawn(7))).ops == ["RMSNormalization", "Add"]


def test_rows_far_from_zero_keep_their_precision():
    g = Net()
    x = g.fed("x", ["batch", 67], g.random.normal(1000, 1, (3, 67)).astype(np.float32))
    assert fused(g, y=norm(g, x, True)[0], options={"tolerance": 1e-3}).ops == ["LayerNormalization"]


def test_a_scale_after_the_shift_stays():
    g = Net()
    y = g.Mul(g.Add(norm(g, g.fed("x", ["batch", 7]), True)[0], g.drawn(7)), g.drawn(7))
    assert fused(g, y=y).ops == ["LayerNormalization", "Mul"]


@KINDS
@pytest.mark.parametrize(
    ("change", "reason"),
    [
        ({"axis": 0}, "another axis"),
        ({"keepdims": 0}, "drops its axis"),
        ({"epsilon": np.linspace(0.1, 0.5, 5)}, "epsilon"),
        ({"epsilon": [[[0.1]]]}, "adds axes"),
    ],
)
def test_near_misses(name, centred, change, reason):
    g = Net()
    result = fused(g, y=norm(g, g.fed("x", [5, 5]), centred, **change)[0])
    assert "Sqrt" in result.ops
    assert reason in result.reasons(name)


@KINDS
@pytest.mark.parametrize("use", USES)
def test_a_needed_intermediate_is_declined(name, centred, use):
    g = Net()
    y, variance = norm(g, g.fed("x", ["batch", 7]), centred)
    result = fused(g, y=y, z=g.also(use, variance))
    assert "Sqrt" in result.ops
    assert USES[use] in result.reasons(name)


@KINDS
@pytest.mark.parametrize("shape", [(5, 1), (5, 5), (1, 1, 5)])
def test_a_scale_with_another_broadcast_stays(name, centred, shape):
    g = Net()
    result = fused(g, y=g.Mul(norm(g, g.fed("x", [5, 5]), centred)[0], g.drawn(*shape)))
    assert result.ops == [f"{name}alization", "Mul"]
    assert "each column" in result.reasons("scale or shift into norm")


@pytest.mark.parametrize(("power", "outside", "reason"), [(4, False, "squares"), (2, True, "outside")])
def test_another_formula_is_reported(power, outside, reason):
    g = Net()
    x, epsilon = g.fed("x", ["batch", 7]), g.constant(0.1, np.float32)
    mean = g.ReduceMean(g.Pow(x, g.constant(power, np.float32)), g.ints(-1))
    result = fused(g, y=g.Div(x, g.Add(g.Sqrt(mean), epsilon) if outside else g.Sqrt(g.Add(mean, epsilon))))
    assert "Sqrt" in result.ops
    assert reason in result.reasons("RMSNorm")


def test_nothing_is_reordered_in_a_model_that_rounds_its_activations():
    g = Net()
    y, step = norm(g, g.fed("x", ["batch", 7]), True)[0], g.constant(0.1, np.float32)
    result = fused(g, y=g.DequantizeLinear(g.QuantizeLinear(y, step), step))
    assert "Sqrt" in result.ops
    assert "rounds its activations" in result.reasons("every fusion")
