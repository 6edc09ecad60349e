import pytest

from tests.passes.fuse.formulas import gated
from tests.passes.fuse.fusing import USES, Net, fused


@pytest.mark.parametrize("order", range(3))
def test_any_order_of_the_factors(order):
    g = Net()
    assert fused(g, y=gated(g, g.fed("gate", ["batch", 7]), g.fed("up", ["batch", 7]), order)).ops == [
        "SwiGLU"
    ]


@pytest.mark.parametrize("names", [("gate", "up"), ("up", "gate")])
def test_siblings_become_one_layer_with_the_gate_first(names):
    g = Net()
    x = g.fed("x", ["batch", "seq", 7])
    result = fused(g, y=gated(g, **{name: g.layer(x, 7, 5, name, bias=True) for name in names}))
    assert result.ops == ["Linear"]
    assert (result.layers[0].name, result.layers[0].activation) == ("gate + up", "swiglu")


@pytest.mark.parametrize("step", [1, -1])
@pytest.mark.parametrize("cut", ["Split", "Slice"])
def test_the_halves_of_one_layer_in_either_order(cut, step):
    g = Net()
    y = g.layer(g.fed("x", ["batch", 7]), 7, 10, bias=True)
    if cut == "Split":
        halves = g.node("Split", [y], {"axis": 1, "num_outputs": 2}, outputs=2).outputs
    else:
        halves = [g.Slice(y, g.ints(start), g.ints(end), g.ints(-1)) for start, end in ((0, -5), (5, 99))]
    result = fused(g, y=gated(g, *halves[::step]))
    assert result.ops == ["Linear"]
    assert {part.module for part in result.layers[0].parts} == {"layer"}


@pytest.mark.parametrize(("axis", "second"), [(0, (5, 10)), (1, (4, 9))])
def test_other_cuts_stay_outside_the_layer(axis, second):
    g = Net()
    y = g.layer(g.fed("x", [10, 7]), 7, 10)
    halves = [g.Slice(y, g.ints(start), g.ints(end), g.ints(axis)) for start, end in ((0, 5), second)]
    assert fused(g, y=gated(g, *halves)).ops == ["Linear", "Slice", "Slice", "SwiGLU"]


def test_a_broadcast_factor_is_declined():
    g = Net()
    result = fused(g, y=gated(g, g.fed("gate", ["batch", 7]), g.fed("up", ["batch", 1])))
    assert "SwiGLU" not in result.ops
    assert "same shape" in result.reasons("SwiGLU")


@pytest.mark.parametrize("use", USES)
def test_a_needed_intermediate_is_declined(use):
    g = Net()
    y = gated(g, g.fed("gate", ["batch", 7]), g.fed("up", ["batch", 7]))
    result = fused(g, y=y, z=g.also(use, y.producer().inputs[0]))
    assert "SwiGLU" not in result.ops
    assert USES[use] in result.reasons("SwiGLU")
