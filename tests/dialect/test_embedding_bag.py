"""The standard definition of a bag equals PyTorch."""

import numpy as np
import pytest
import torch
from torch.nn import functional

from tensorsmith.dialect import embedding_bag
from tensorsmith.dialect.embedding_bag import Lookup
from tensorsmith.dialect.standard import lower
from tensorsmith.graph.checking import check
from tests.graphs import Sketch, run_standard

RNG = np.random.default_rng(0)
TABLE = RNG.normal(size=(11, 5)).astype(np.float32)


def bag_model(pooling, *, flat, padding=-1, last_offset=False, weighted=False, dtype=np.int64):
    g = Sketch()
    shape = ["n"] if flat else ["batch", "items"]
    lookup = Lookup(
        "t",
        g.named("t", TABLE),
        g.input("ids", shape, dtype),
        5,
        pooling=pooling,
        padding=padding,
        offsets=g.input("offsets", ["bags"], dtype) if flat else None,
        last_offset=last_offset,
        weights=g.input("weights", shape) if weighted else None,
    )
    model = g.finish(y=embedding_bag.write(g, [lookup])[0])
    check(lower(model))
    return model


@pytest.mark.parametrize("dtype", [np.int64, np.int32])
@pytest.mark.parametrize("last_offset", [False, True])
@pytest.mark.parametrize("padding", [-1, 3])
@pytest.mark.parametrize(
    ("pooling", "weighted"), [("sum", False), ("sum", True), ("mean", False), ("max", False)]
)
def test_ragged_bags_with_empty_ones_first_between_and_last(pooling, weighted, padding, last_offset, dtype):
    feeds = {
        "ids": np.array([1, 3, 10, 3, 3, 0, 7], dtype),
        "offsets": np.array([0, 0, 3, 3, 5, 7] + [7] * last_offset, dtype),
    }
    if weighted:
        feeds["weights"] = RNG.normal(size=7).astype(np.float32)
    tensors = {name: torch.from_numpy(array) for name, array in feeds.items()}
    expected = functional.embedding_bag(
        tensors["ids"],
        torch.from_numpy(TABLE),
        tensors["offsets"],
        mode=pooling,
        per_sample_weights=tensors.get("weights"),
        include_last_offset=last_offset,
        padding_idx=None if padding < 0 else padding,
    )
    model = bag_model(
        pooling, flat=True, padding=padding, last_offset=last_offset, weighted=weighted, dtype=dtype
    )
    np.testing.assert_allclose(run_standard(model, feeds)["y"], expected, atol=1e-6)


@pytest.mark.parametrize("pooling", ["sum", "mean", "max"])
def test_rectangular_bags_leave_padding_out(pooling):
    ids = np.array([[1, 3, 4], [3, 3, 3], [10, 0, 2]])
    expected = functional.embedding_bag(
        torch.from_numpy(ids), torch.from_numpy(TABLE), mode=pooling, padding_idx=3
    )
    actual = run_standard(bag_model(pooling, flat=False, padding=3), {"ids": ids})["y"]
    np.testing.assert_allclose(actual, expected, atol=1e-6)


@pytest.mark.parametrize("pooling", ["sum", "mean", "max"])
@pytest.mark.parametrize("bags", [0, 2])
def test_no_ids_at_all(pooling, bags):
    ragged = {"ids": np.zeros(0, np.int64), "offsets": np.zeros(bags, np.int64)}
    rectangular = {"ids": np.zeros((bags, 0 if bags else 3), np.int64)}
    for feeds in (ragged, rectangular):
        actual = run_standard(bag_model(pooling, flat="offsets" in feeds), feeds)["y"]
        np.testing.assert_array_equal(actual, np.zeros((bags, 5), np.float32), strict=True)


@pytest.mark.parametrize("bad", [-1, 11])
def test_an_id_outside_the_table_is_never_wrapped(bad):
    with pytest.raises(Exception, match="out of data bounds"):
        run_standard(bag_model("none", flat=False), {"ids": np.array([[0, bad]])})
