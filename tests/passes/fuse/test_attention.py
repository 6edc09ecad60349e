import numpy as np
import pytest

from tests.passes.fuse.formulas import attend, join_heads, split_heads
from tests.passes.fuse.fusing import USES, Net, fused

LOWEST = float(np.finfo(np.float32).min)
HEADS = "head splitting into attention"


def operands(g, lead=("batch", 2)):
    return g.fed("q", [*lead, "seq", 6]), g.fed("k", [*lead, "keys", 6]), g.fed("v", [*lead, "keys", 7])


def hidden(g, name="hidden"):
    """Some of the first row's keys, none of the second's and all of the third's."""
    array = np.array([[0, 1, 0, 1], [0, 0, 0, 0], [1, 1, 1, 1]], bool).reshape(3, 1, 1, 4)
    return g.fed(name, ["batch", 1, 1, "keys"], array)


@pytest.mark.parametrize("lead", [("batch", 2), ("batch",)])
@pytest.mark.parametrize("scale", ["q", "k", "both", "scores", "none"])
def test_the_scale_in_any_place(scale, lead):
    g = Net()
    assert fused(g, y=attend(g, *operands(g, lead), len(lead) + 2, scale)[0]).ops == ["Attention"]


@pytest.mark.parametrize(
    ("lead", "shape"),
    [(("batch", 2), s) for s in ([], ["keys"], ["seq", 1], [2, "seq", "keys"], ["batch", 1, 1, "keys"])]
    + [(("batch",), s) for s in (["seq", "keys"], ["batch", 1, "keys"], ["batch", "seq", "keys"])],
)
def test_a_mask_of_any_broadcast(lead, shape):
    g = Net()
    mask = g.fed("mask", shape, np.array(g.random.normal(size=[g.sizes.get(s, s) for s in shape]), "f"))
    y, _ = attend(g, *operands(g, lead), len(lead) + 2, masked=lambda scores: g.Add(mask, scores))
    assert fused(g, y=y).log.applied["attention"] == 1


@pytest.mark.parametrize("value", [-np.inf, LOWEST, -1e9, -1e4])
@pytest.mark.parametrize("style", ["add", "fill", "keep"])
@pytest.mark.parametrize("guard", [False, True])
def test_fully_masked_rows_keep_their_answer(style, value, guard):
    g = Net()
    hide, low = hidden(g), g.number(value)
    if value == -np.inf and not guard:
        g.feeds["hidden"][2, ..., 0] = False
    masked = {
        "add": lambda scores: g.Add(scores, g.Where(hide, low, g.number(0))),
        "fill": lambda scores: g.Where(hide, low, scores),
        "keep": lambda scores: g.Where(g.Not(hide), scores, low),
    }[style]
    # Beside -1e4, float32 holds a score to about 0.001.
    tolerance = 2e-3 if (style, value) == ("add", -1e4) else 2e-5
    result = fused(
        g, y=attend(g, *operands(g), masked=masked, guard=guard)[0], options={"tolerance": tolerance}
    )
    assert result.log.applied["attention"] == 1


@pytest.mark.parametrize("value", [-np.inf, LOWEST])
def test_a_bias_a_causal_fill_and_a_padding_mask_together(value):
    g = Net()
    causal, bias = (
        g.fed("causal", ["seq", "keys"], np.tri(5, 4, dtype=bool)),
        g.fed("bias", [2, "seq", "keys"]),
    )
    padding = g.Where(hidden(g), g.number(LOWEST), g.number(0))

    def masked(scores):
        return g.Add(g.Where(causal, g.Add(scores, bias), g.number(value)), padding)

    assert fused(g, y=attend(g, *operands(g), masked=masked)[0]).log.applied["attention"] == 1


@pytest.mark.parametrize(
    ("masked", "reason"),
    [
        (lambda g, s: g.Where(hidden(g), g.number(-5), s), "does not hide"),
        (lambda g, s: g.Add(g.Where(hidden(g), g.number(-1e9), s), g.drawn(1)), "outweigh"),
        (lambda g, s: g.Mul(g.Add(s, g.fed("mask", ["keys"])), g.number(0.5)), "scaled after"),
        (lambda g, s: g.Mul(s, g.number(-0.5)), "positive"),
        (lambda g, s: g.Add(s, g.fed("mask", [4, 1, 1, 1, "keys"])), "larger shape"),
    ],
)
def test_near_misses(masked, reason):
    g = Net()
    result = fused(g, y=attend(g, *operands(g), masked=lambda scores: masked(g, scores))[0])
    assert "Attention" not in result.ops
    assert reason in result.reasons("attention")


def test_another_softmax_axis_is_declined():
    g = Net()
    assert "another axis" in fused(g, y=attend(g, *operands(g), axis=2)[0]).reasons("attention")


def test_keys_shared_by_the_batch_are_declined():
    g = Net()
    k = g.fed("k", [1, 2, "keys", 6])
    assert "same batch" in fused(g, y=attend(g, g.fed("q", ["batch", 2, "seq", 6]), k, k)[0]).reasons(
        "attention"
    )


@pytest.mark.parametrize("use", USES)
def test_needed_weights_are_declined(use):
    g = Net()
    y, weights = attend(g, *operands(g))
    assert USES[use] in fused(g, y=y, z=g.also(use, weights)).reasons("attention")


def test_no_transposes_remain_and_two_layers_share_their_mask():
    g = Net()
    x, mask = g.fed("x", ["batch", "seq", 6]), g.fed("mask", ["batch", 1, 1, "seq"])
    for _ in range(2):
        heads = [split_heads(g, g.layer(x, 6, 6, name), 2, 3) for name in "qkv"]
        x = join_heads(g, attend(g, *heads, masked=lambda scores: g.Add(scores, mask))[0])
    result = fused(g, y=x)
    assert result.ops[-4:] == ["Attention", "Linear", "Split", "Attention"]
    assert (result.counts["Expand"], result.counts["Transpose"], result.counts["Reshape"]) == (1, 0, 0)


@pytest.mark.parametrize("causal", [0, 1])
def test_grouped_heads_take_the_3d_form(causal):
    g = Net()
    shapes = (("q", "seq", 4, 3), ("k", "keys", 2, 3), ("v", "keys", 2, 5))
    heads = [split_heads(g, g.fed(name, ["batch", length, n * d]), n, d) for name, length, n, d in shapes]
    assert fused(g, y=join_heads(g, g.Attention(*heads, is_causal=causal))).ops == ["Attention"]


@pytest.mark.parametrize("use", USES)
def test_needed_heads_are_declined(use):
    g = Net()
    x = split_heads(g, g.fed("x", ["batch", "seq", 6]), 2, 3)
    assert USES[use] in fused(g, y=join_heads(g, g.Attention(x, x, x)), z=g.also(use, x)).reasons(HEADS)
