import numpy as np
import onnx_ir as ir
import pytest

from tensorsmith.graph.tensors import RowTensor
from tensorsmith.passes.fuse import Fuse
from tests.graphs import op_types
from tests.passes.fuse.fusing import Net, fused


def test_constants_are_folded_and_a_folded_weight_makes_a_layer():
    g = Net()
    weight = g.Mul(g.Constant(value=ir.tensor(np.arange(35, dtype="f").reshape(7, 5))), g.Sqrt(g.number(0.3)))
    assert fused(g, y=g.MatMul(g.fed("x", ["batch", 7]), weight)).ops == ["Linear"]


@pytest.mark.parametrize("op_type", ["Div", "Mod", "Mul", "Add"])
def test_negative_integers_fold_as_they_run(op_type):
    g = Net()
    folded = getattr(g, op_type)(g.ints(-7, 7, -9, 2**53 + 1), g.ints(2, -2, 3, 2))
    y = g.Sub(g.fed("x", [4], dtype=np.int64), folded)
    assert fused(g, y=y, options={"tolerance": 0}).ops == ["Sub"]


def test_no_ops_go():
    g = Net()
    x = g.fed("x", ["batch", 7])
    y = g.Dropout(g.CastLike(g.Cast(g.Identity(g.Relu(x)), to=1), x), g.number(0.5))
    y = g.Mul(g.number(1), g.Expand(g.Reshape(y, g.Shape(x)), g.ints(1, 7)))
    y = g.Slice(g.Transpose(g.Transpose(y)), g.ints(0), g.ints(2**63 - 1), g.ints(0))
    assert fused(g, y=y).ops == ["Relu"]


def test_what_only_keeps_the_shape_stays():
    g = Net()
    y = g.Slice(g.Transpose(g.fed("x", [4, 4])), g.ints(-1), g.ints(-9), g.ints(0), g.ints(-1))
    y = g.Cast(g.Cast(y, to=ir.DataType.FLOAT16), to=1)
    assert fused(g, y=y).ops == ["Transpose", "Slice", "Cast", "Cast"]


def test_transposes_are_joined():
    g = Net()
    y = g.Transpose(g.Transpose(g.fed("x", ["batch", 2, 7]), perm=[1, 2, 0]), perm=[1, 0, 2])
    assert fused(g, y=y).ops == ["Transpose"]


def test_unknown_sizes_are_not_taken_for_equal():
    g = Net()
    x, like = (
        g.fed("x", [None, None], np.ones((1, 6), "f")),
        g.fed("like", [None, None], np.ones((3, 2), "f")),
    )
    result = fused(
        g, y=g.Reshape(x, g.Shape(like)), z=g.Expand(x, g.Concat(g.Shape(like, end=1), g.ints(1), axis=0))
    )
    assert result.counts["Reshape"] == result.counts["Expand"] == 1


@pytest.mark.parametrize("batch", [0, 3])
def test_a_computed_reshape_target_becomes_constant_and_takes_an_empty_batch(batch):
    g = Net(sizes={"batch": batch, "seq": 5})
    x = g.fed("x", ["batch", "seq", 6])
    kept = g.Reshape(x, g.Concat(g.Shape(x, end=2), g.ints(2, 3), axis=0), allowzero=1)
    rows = g.Mul(g.Shape(x, end=1), g.Shape(x, start=1, end=2))
    merged = g.Reshape(x, g.Concat(rows, g.ints(6), axis=0), allowzero=1)
    assert fused(g, kept=kept, merged=merged).ops == ["Reshape", "Reshape"]


def test_a_reshape_of_a_reshape_keeps_the_meaning_of_zero():
    g = Net()
    y = g.Reshape(g.Reshape(g.fed("x", ["batch", "seq", 6]), g.ints(-1, 6)), g.ints(0, 2, 3))
    assert fused(g, y=y).ops == ["Reshape"]


def test_known_sizes_become_constants_and_named_ones_keep_their_names():
    g = Net()
    x = g.fed("x", ["batch", 7])
    result = fused(g, y=g.Div(g.Relu(x), g.Cast(g.Gather(g.Shape(x), g.ints(1)), to=1)))
    assert result.ops == ["Relu", "Div"]
    assert result.node("Relu").outputs[0].shape == ["batch", 7]


def test_common_subexpressions_are_shared_but_not_near_ones():
    g = Net()
    x = g.fed("x", ["batch", 7])
    terms = [g.LeakyRelu(g.Add(x, g.number(c)), alpha=a) for c, a in ((2, 0.1), (2, 0.1), (2, 0.2), (3, 0.1))]
    assert fused(g, y=g.Sum(*terms)).counts == {"Add": 2, "LeakyRelu": 3, "Sum": 1}


def test_outputs_keep_their_names_whatever_they_turn_out_to_be():
    g = Net()
    x = g.fed("x", ["batch", 7])
    result = fused(g, a=g.Cast(x, to=1), b=g.Relu(x), c=g.Relu(x), d=g.Neg(g.drawn(3)), e=g.Shape(x, start=1))
    assert result.counts == {"Relu": 1, "Identity": 4}


def test_random_operators_are_neither_folded_nor_shared():
    g = Net()
    like, training = g.drawn(3), g.constant(True, bool)
    draws = [g.RandomNormalLike(like) for _ in "ab"] + [
        g.Dropout(like, g.number(0.5), training) for _ in "ab"
    ]
    model = g.finish(y=g.Sum(*draws))
    assert op_types(Fuse(from_onnx=True)(model).model) == op_types(model)


def test_what_would_grow_or_be_stored_twice_is_not_folded():
    g = Net()
    x, tied = g.fed("x", [300, 30]), g.drawn(300, 30)
    y = g.Sum(x, g.Expand(g.drawn(30), g.ints(300, 30)), tied, g.Neg(tied))
    assert fused(g, y=y).ops == ["Expand", "Neg", "Sum"]


def test_an_initializer_that_is_an_input_is_not_a_constant():
    g = Net()
    default = g.named("scale", np.ones(1, "f"))
    g.graph.inputs.append(default)
    g.feeds["scale"] = np.full(1, 3, "f")
    assert fused(g, y=g.Mul(g.fed("x", ["batch", 7]), default)).ops == ["Mul"]


def test_large_weights_are_never_read():
    def unreadable(*shape):
        return g.weight("large", RowTensor(lambda *rows: pytest.fail("read"), ir.DataType.FLOAT, shape))

    g = Net()
    x, image = g.fed("x", ["batch", 400]), g.fed("image", [1, 400, 2, 2])
    a, b = (g.layer(x, 400, 400, name, weight=unreadable(400, 400)) for name in "ab")
    norm = g.BatchNormalization(
        g.Conv(image, unreadable(400, 400, 1, 1)), *[g.Abs(g.drawn(400)) for _ in range(4)]
    )
    model = g.finish(y=g.Mul(g.Mul(b, g.Sigmoid(b)), a), z=norm, w=g.Neg(unreadable(400, 400)))
    assert sorted(op_types(Fuse(from_onnx=True)(model).model)) == ["Conv", "Linear", "Neg"]


def test_a_long_graph_does_not_exhaust_the_stack():
    g = Net()
    y = g.fed("x", ["batch", 3])
    for _ in range(1200):
        y = g.Identity(g.Neg(y))
    assert fused(g, y=y).counts == {"Neg": 1200}
