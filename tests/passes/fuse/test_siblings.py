import pytest

from tensorsmith.dialect import experts
from tensorsmith.dialect.linear import Part
from tests.passes.fuse.fusing import Net, fused

WIDTHS = {"q": 6, "k": 3, "v": 5}


def projections(g):
    x = g.fed("x", ["batch", "seq", 7])
    return {name: g.layer(x, 7, width, name, bias=name != "k") for name, width in WIDTHS.items()}


@pytest.mark.parametrize("batch", [0, 3])
def test_layers_with_and_without_bias_are_joined(batch):
    g = Net(sizes={"batch": batch, "seq": 2})
    result = fused(g, **projections(g))
    assert result.ops == ["Linear", "Split"]
    assert result.layers[0].parts == (Part("q", 6), Part("k", 3), Part("v", 5))


def test_a_layer_of_another_precision_stays_apart():
    g = Net()
    result = fused(g, **projections(g), options={"precision_of": lambda module: module == "k"})
    assert [layer.name for layer in result.layers] == ["q + v", "k"]
    assert "another precision" in result.reasons("sibling projections")


def test_a_shared_weight_is_not_stored_twice():
    g = Net()
    outputs = projections(g)
    tied = outputs["v"].producer().inputs[1]
    result = fused(g, **outputs, other=g.layer(g.fed("z", [2, 7]), 7, 5, "other", weight=tied))
    assert [layer.name for layer in result.layers] == ["q + k", "v", "other"]
    assert result.layers[1].weight is result.layers[2].weight
    assert "shared" in result.reasons("sibling projections")


def test_one_activation_for_all_moves_into_the_layer():
    g = Net()
    result = fused(g, **{name: g.Relu(y) for name, y in projections(g).items()})
    assert result.ops == ["Linear", "Split"]
    assert result.layers[0].activation == "relu"


def test_different_activations_stay_outside():
    g = Net()
    result = fused(g, **{name: g.LeakyRelu(y, alpha=WIDTHS[name] / 10) for name, y in projections(g).items()})
    assert result.counts == {"Linear": 1, "Split": 1, "LeakyRelu": 3}
    assert "same activation" in result.reasons("activation into linear layer")


def test_a_mixtures_router_stays_apart():
    g = Net()
    x = g.fed("x", ["batch", 7])
    shares, chosen = g.node("TopK", [g.layer(x, 7, 4, "router"), g.ints(2)], outputs=2).outputs
    stacks = experts.Stack(g.drawn(4 * 2 * 3, 7)), experts.Stack(g.drawn(4 * 7, 3))
    mixed = experts.write(g, experts.Experts(x, chosen, shares, *stacks, 4, 7, 3, "silu", "experts"))
    result = fused(g, y=mixed, a=g.layer(x, 7, 5, "a"), b=g.layer(x, 7, 2, "b"))
    assert sorted(layer.name for layer in result.layers) == ["a + b", "router"]
