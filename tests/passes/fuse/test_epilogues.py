import numpy as np
import pytest

from tensorsmith.graph.builder import MODULE
from tests.passes.fuse.formulas import gelu
from tests.passes.fuse.fusing import USES, Net, fused

ACTIVATIONS = {
    "relu": lambda g, x: g.Relu(x),
    "leaky_relu": lambda g, x: g.LeakyRelu(x, alpha=0.3),
    "gelu": lambda g, x: gelu(g, x)[0],
    "gelu_tanh": lambda g, x: g.Gelu(x, approximate="tanh"),
    "silu": lambda g, x: g.Mul(g.Sigmoid(x), x),
    "sigmoid": lambda g, x: g.Sigmoid(x),
    "tanh": lambda g, x: g.Tanh(x),
}


@pytest.mark.parametrize("kind", ACTIVATIONS)
def test_bias_addend_activation_and_residual_make_one_layer(kind):
    g = Net()
    x, addend, residual = (
        g.fed(name, ["batch", "seq", size]) for name, size in (("x", 7), ("a", 5), ("r", 5))
    )
    y = g.layer(x, 7, 5)
    y.producer().metadata_props[MODULE] = "mlp.up"
    result = fused(g, y=g.Add(residual, ACTIVATIONS[kind](g, g.Add(g.Add(g.drawn(5), y), addend))))
    (layer,) = result.layers
    assert result.ops == ["Linear"]
    assert (layer.activation, layer.addend.name, layer.residual.name) == (kind, "a", "r")
    assert result.node("Linear").metadata_props[MODULE] == "mlp.up"
    assert result.log.declined == []


@pytest.mark.parametrize("shape", [(), (1,), (5,), (1, 5)])
def test_a_second_bias_joins_the_first(shape):
    g = Net()
    assert fused(g, y=g.Add(g.layer(g.fed("x", ["batch", 7]), 7, 5, bias=True), g.drawn(*shape))).ops == [
        "Linear"
    ]


@pytest.mark.parametrize("shape", [(5, 1), (1, 1, 5), (2, 5, 5)])
def test_a_constant_with_another_broadcast_is_declined(shape):
    g = Net()
    result = fused(g, y=g.Add(g.layer(g.fed("x", [5, 7]), 7, 5), g.drawn(*shape)))
    assert result.ops == ["Linear", "Add"]
    assert "broadcast" in result.reasons("residual into linear layer")


def test_what_follows_an_activation_does_not_move_before_it():
    g = Net()
    y = g.Tanh(g.Add(g.Relu(g.layer(g.fed("x", ["batch", 7]), 7, 5)), g.drawn(5)))
    assert fused(g, y=y).ops == ["Linear", "Add", "Tanh"]


@pytest.mark.parametrize(("rows", "other_rows"), [(None, None), ("batch", "one"), ("batch", 1)])
def test_a_residual_that_may_be_broadcast_is_declined(rows, other_rows):
    g = Net()
    x, other = g.fed("x", [rows, 7], np.ones((3, 7), "f")), g.fed("r", [other_rows, 5], np.ones((1, 5), "f"))
    assert fused(g, y=g.Add(g.layer(x, 7, 5), other)).ops == ["Linear", "Add"]


def test_an_unnamed_axis_is_still_equal_to_itself_and_a_residual_may_be_computed_later():
    g = Net()
    x = g.fed("x", [None, 7], np.ones((3, 7), "f"))
    assert fused(g, y=g.Add(g.layer(x, 7, 7), g.Neg(x))).ops == ["Neg", "Linear"]


@pytest.mark.parametrize("other", [lambda g, y: y, lambda g, y: g.Neg(y)])
def test_a_residual_made_from_the_result_is_declined(other):
    g = Net()
    y = g.layer(g.fed("x", ["batch", 7]), 7, 5)
    result = fused(g, y=g.Add(y, other(g, y)))
    assert "Add" in result.ops
    assert result.reasons("residual into linear layer")


@pytest.mark.parametrize("use", USES)
@pytest.mark.parametrize("what", ["bias", "residual", "activation"])
def test_a_needed_result_is_declined(what, use):
    g = Net()
    x = g.fed("x", ["batch", 7])
    y = g.layer(x, 7, 7, "dense")
    after = g.Relu(y) if what == "activation" else g.Add(y, x if what == "residual" else g.drawn(7))
    result = fused(g, y=after, z=g.also(use, y))
    assert after.producer().op_type in result.ops
    assert USES[use] in result.reasons(f"{what} into linear layer")
    assert [each.where for each in result.log.declined] == ["dense"]


def test_a_scale_is_not_folded_into_the_weight():
    g = Net()
    assert fused(g, y=g.Mul(g.layer(g.fed("x", ["batch", 7]), 7, 5), g.drawn(5))).ops == ["Linear", "Mul"]


def test_shapes_are_followed_through_a_subgraph():
    g = Net()
    x = g.fed("x", ["batch", 7])
    chosen = g.branch(g.layer(g.Neg(x), 7, 7))
    assert fused(g, y=g.Add(g.layer(chosen, 7, 7), x)).ops == ["Neg", "Linear", "If", "Linear"]
