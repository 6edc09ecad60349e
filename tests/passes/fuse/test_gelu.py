import numpy as np
import pytest

from tests.passes.fuse.formulas import gelu
from tests.passes.fuse.fusing import USES, Net, fused

FORMS = {"erf": "none", "tanh": "tanh", "factored tanh": "tanh"}


@pytest.mark.parametrize("order", range(4))
@pytest.mark.parametrize("form", FORMS)
def test_each_form_in_each_order(form, order):
    g = Net()
    result = fused(g, y=gelu(g, g.Mul(g.fed("x", ["batch", 7]), g.number(2.5)), form, order)[0])
    assert result.ops == ["Mul", "Gelu"]
    assert result.node("Gelu").attributes["approximate"].value == FORMS[form]


@pytest.mark.parametrize("change", [{"factor": 1.0001}, {"half": 0.5001}])
@pytest.mark.parametrize("form", FORMS)
def test_other_constants_are_declined(form, change):
    g = Net()
    result = fused(g, y=gelu(g, g.fed("x", ["batch", 7]), form, **change)[0])
    assert "Gelu" not in result.ops
    assert "constants" in result.reasons("GELU")


@pytest.mark.parametrize("use", USES)
def test_a_needed_intermediate_is_declined(use):
    g = Net()
    y, curve = gelu(g, g.fed("x", ["batch", 7]))
    result = fused(g, y=y, z=g.also(use, curve))
    assert "Gelu" not in result.ops
    assert USES[use] in result.reasons("GELU")


def test_a_constant_that_adds_axes_is_declined():
    g = Net()
    assert "adds axes" in fused(g, y=gelu(g, g.fed("x", [7]), half=[[0.5]])[0]).reasons("GELU")


@pytest.mark.parametrize("dtype", [np.float16, np.float64])
def test_other_types_pass_through(dtype):
    g = Net()
    result = fused(g, y=gelu(g, g.fed("x", ["batch", 7], dtype=dtype), "tanh", dtype=dtype)[0])
    assert "Gelu" not in result.ops
    assert "not float32" in result.reasons("GELU")


def test_a_plain_tanh_is_not_reported():
    g = Net()
    x = g.fed("x", ["batch", 7])
    assert fused(g, y=g.Mul(x, g.Tanh(x))).log.declined == []
