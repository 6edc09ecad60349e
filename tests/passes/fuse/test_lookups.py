import numpy as np
import pytest

from tensorsmith.dialect import embedding_bag
from tests.passes.fuse.fusing import USES, Net, fused

POOLING = "lookup with pooling"


def ids(g, name="ids", shape=("batch", "seq")):
    return g.fed(name, list(shape), dtype=np.int64)


@pytest.mark.parametrize("keepdims", [0, 1])
@pytest.mark.parametrize("shape", [("seq",), ("batch", "seq"), ("batch", 2, "seq")])
@pytest.mark.parametrize("pooling", ["Sum", "Mean", "Max"])
def test_pooling_counts_the_padding_id_like_any_other(pooling, shape, keepdims):
    g = Net()
    rows = g.lookup(ids(g, shape=shape), padding=2)
    g.feeds["ids"][..., 0] = 2
    result = fused(g, y=getattr(g, f"Reduce{pooling}")(rows, g.ints(-2), keepdims=keepdims))
    assert result.ops == ["EmbeddingBag"] + ["Unsqueeze"] * keepdims
    assert result.bags[0][0].pooling == pooling.lower()


@pytest.mark.parametrize("sizes", [{"batch": 3, "seq": 5}, {"batch": 0, "seq": 5}, {"batch": 3, "seq": 0}])
def test_weights_for_each_id(sizes):
    g = Net(sizes=sizes)
    rows, weights = g.lookup(ids(g)), g.Unsqueeze(g.fed("weights", ["batch", "seq"]), g.ints(-1))
    result = fused(g, y=g.ReduceSum(g.Mul(weights, rows), g.ints(1), keepdims=0))
    assert result.ops == ["EmbeddingBag"]
    assert result.bags[0][0].weights.name == "weights"


def test_a_masked_mean_keeps_its_division():
    g = Net()
    history = ids(g)
    rows, mask = g.lookup(history), g.Cast(g.Unsqueeze(g.Greater(history, g.ints(2)), g.ints(2)), to=1)
    total, count = (g.ReduceSum(each, g.ints(1), keepdims=0) for each in (g.Mul(rows, mask), mask))
    result = fused(g, y=g.Div(total, g.Max(count, g.number(1))))
    assert (result.bags[0][0].pooling, result.counts["ReduceSum"]) == ("sum", 1)


@pytest.mark.parametrize("axes", [(0,), (2,), (1, 2), ()])
def test_another_axis_is_declined(axes):
    g = Net()
    assert "another axis" in fused(g, y=g.ReduceSum(g.lookup(ids(g)), g.ints(*axes))).reasons(POOLING)


@pytest.mark.parametrize(
    ("op_type", "shape"),
    [("ReduceSum", ["batch", "seq", 6]), ("ReduceSum", ["seq", 1]), ("ReduceMean", ["batch", "seq", 1])],
)
def test_other_weights_are_declined(op_type, shape):
    g = Net()
    result = fused(g, y=getattr(g, op_type)(g.Mul(g.lookup(ids(g)), g.fed("weights", shape)), g.ints(1)))
    assert op_type in result.ops
    assert "weight for each id" in result.reasons(POOLING)


@pytest.mark.parametrize(("length", "pooling"), [("seq", "none"), (4, "max")])
def test_the_maximum_in_an_onnx_source_needs_an_axis_that_cannot_be_empty(length, pooling):
    g = Net()
    y = g.ReduceMax(g.lookup(ids(g, shape=("batch", length))), g.ints(1))
    assert fused(g, y=y, options={"from_onnx": True}).bags[0][0].pooling == pooling


@pytest.mark.parametrize("use", USES)
def test_needed_rows_are_declined(use):
    g = Net()
    rows = g.lookup(ids(g))
    assert USES[use] in fused(g, y=g.ReduceSum(rows, g.ints(1)), z=g.also(use, rows)).reasons(POOLING)


def test_independent_lookups_merge_though_their_ids_come_late():
    g = Net()
    first = g.Relu(g.lookup(ids(g, "a"), 3, "a"))
    second = g.ReduceMean(g.lookup(g.Abs(ids(g, "b")), 5, "b"), g.ints(1), keepdims=0)
    offsets = g.fed("offsets", ["batch"], np.array([0, 0, 2]))
    third = g.lookup(ids(g, "c", ["seq"]), 4, "c", pooling="sum", offsets=offsets)
    result = fused(g, x=first, y=second, z=third)
    assert result.ops == ["Abs", "EmbeddingBag", "Relu"]
    assert [lookup.name for lookup in result.bags[0]] == ["a", "b", "c"]


@pytest.mark.parametrize("nested", [False, True])
def test_a_lookup_that_depends_on_another_stays_apart(nested):
    g = Net()
    first = g.lookup(ids(g, "a"), name="a")
    chosen = g.lookup(g.ArgMax(g.branch(first) if nested else first, axis=-1), name="chosen")
    result = fused(g, x=chosen, y=g.lookup(ids(g, "b"), name="b"))
    assert [[lookup.name for lookup in bag] for bag in result.bags] == [["a", "b"], ["chosen"]]


@pytest.mark.parametrize("axis", [1, -1])
def test_lookups_write_side_by_side_where_they_are_concatenated(axis):
    g = Net()
    a, b, c, d, e = (g.lookup(ids(g, name), 3 + n, name, pooling="sum") for n, name in enumerate("abcde"))
    result = fused(g, y=g.Concat(d, a, g.fed("x", ["batch", 2]), b, e, axis=axis), z=c)
    assert result.ops == ["EmbeddingBag", "Concat"]
    outputs = [[lookup.name for lookup in output] for output in embedding_bag.by_output(result.bags[0])]
    assert sorted(outputs) == [["b", "e"], ["c"], ["d", "a"]]


def test_a_sum_over_concatenated_rows_is_not_taken_for_one_lookups():
    g = Net()
    joined = g.Concat(g.lookup(ids(g, "a"), 3, "a"), g.lookup(ids(g, "b"), 4, "b"), axis=2)
    assert fused(g, y=g.ReduceSum(joined, g.ints(1))).ops == ["EmbeddingBag", "ReduceSum"]


@pytest.mark.parametrize("miss", ["axis", "twice", *USES])
def test_other_concatenations_stay(miss):
    g = Net()
    a, b = (g.lookup(ids(g, name), 4, name) for name in "ab")
    y = g.Concat(a, b, *[a] * (miss == "twice"), axis=int(miss != "axis") + 1)
    result = fused(g, y=y, **({"z": g.also(miss, a)} if miss in USES else {}))
    assert result.counts["Concat"] == 1
    assert not any(lookup.beside_previous for lookup in result.bags[0])
