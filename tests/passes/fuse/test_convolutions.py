import numpy as np
import pytest

from tensorsmith.graph.builder import MODULE
from tests.passes.fuse.fusing import USES, Net, fused


def convolution(g, bias=False, group=1):
    weight = g.named("stem.weight", g.random.normal(size=(6, 4 // group, 3, 3)).astype(np.float32))
    y = g.Conv(g.fed("x", ["batch", 4, 8, 8]), weight, g.drawn(6) if bias else None, group=group)
    y.producer().metadata_props[MODULE] = "stem"
    return y


def batch_norm(g, y):
    return g.BatchNormalization(y, g.drawn(6), g.drawn(6), g.drawn(6), g.Abs(g.drawn(6)), epsilon=0.01)


@pytest.mark.parametrize(("bias", "group"), [(False, 1), (True, 2)])
def test_batch_norm_and_biases_are_folded_and_the_names_stay(bias, group):
    g = Net()
    y = g.Add(batch_norm(g, g.Add(g.drawn(6, 1, 1), convolution(g, bias, group))), g.drawn(1, 6, 1, 1))
    result = fused(g, y=g.Relu(y))
    assert result.ops == ["Conv", "Relu"]
    assert (result.node("Conv").inputs[1].name, result.node("Conv").metadata_props[MODULE]) == (
        "stem.weight",
        "stem",
    )


@pytest.mark.parametrize("shape", [(6,), (6, 1), (1, 1, 6, 1, 1)])
def test_a_constant_along_another_axis_is_declined(shape):
    g = Net()
    result = fused(g, y=g.Add(convolution(g), g.drawn(*shape)))
    assert result.ops == ["Conv", "Add"]
    assert "each channel" in result.reasons("bias into convolution")


@pytest.mark.parametrize("use", USES)
def test_a_needed_result_is_declined(use):
    g = Net()
    y = convolution(g)
    assert USES[use] in fused(g, y=batch_norm(g, y), z=g.also(use, y)).reasons("batch norm into convolution")


def test_a_shared_weight_is_left_alone():
    g = Net()
    y = convolution(g)
    result = fused(g, y=batch_norm(g, y), z=g.Conv(g.fed("other", [1, 4, 3, 3]), y.producer().inputs[1]))
    assert "shared" in result.reasons("batch norm into convolution")
