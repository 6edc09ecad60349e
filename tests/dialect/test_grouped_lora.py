import numpy as np
import pytest

from tensorsmith.adapters import BASE, INDEX, ROUTED, STORE, Site
from tensorsmith.dialect import grouped_lora
from tensorsmith.dialect.grouped_lora import NO_SITE, GroupedLora, Piece
from tests.adapter_stores import Store
from tests.graphs import Sketch, run_standard

SITES = [Site("a", 37, 21), Site("b", 37, 32)]
RANKS = [[3, 5], [0, 1], [4, 0], [0, 0]]
PIECES = (Piece(0, 8, 13, 21), Piece(NO_SITE, 5, 0, 5), Piece(1, 32, 0, 32), Piece(0, 13, 0, 21))


def run(store, x, slots, axis=-2, **optional):
    g = Sketch()
    feeds = {"x": x, "slots": np.asarray(slots, np.int64), **store.feeds, **optional}
    v = {name: g.input(name, [None] * array.ndim, array.dtype) for name, array in feeds.items()}
    lora = GroupedLora(
        v["x"], v["slots"], v[STORE], v[INDEX], PIECES, 37, axis, **{n: v[n] for n in optional}
    )
    return run_standard(g.finish(y=grouped_lora.write(g, lora)), feeds)["y"]


def added(store, x, slot):
    a, b = (x @ (np.zeros((37, site.outputs)) + store.update(slot, site.module)) for site in SITES)
    return np.concatenate([a[..., 13:], np.zeros((*x.shape[:-1], 5)), b, a[..., :13]], axis=-1)


def normal(*shape):
    return np.random.default_rng(1).normal(size=shape).astype(np.float32)


@pytest.mark.parametrize("dtype", [np.float32, np.float16])
@pytest.mark.parametrize(("shape", "axis"), [((6,), -2), ((6, 3), -3), ((3, 6), -2), ((2, 6, 1, 3), -4)])
def test_each_row_gains_its_own_adapter(dtype, shape, axis):
    store, x, slots = Store(SITES, RANKS, dtype), normal(*shape, 37), [2, BASE, 0, 1, 3, 0]
    y = run(store, x, np.c_[slots], axis)
    for row, slot in enumerate(slots):
        np.testing.assert_allclose(y.take(row, axis), added(store, x.take(row, axis), slot), atol=2e-5)
    assert not y.take([1, 4], axis).any()


def test_shares_owners_and_an_addend():
    store, x, addend = Store(SITES, RANKS), normal(5, 37), normal(5, 58)
    slots, shares, owners = [[0, 2], [1, 1], [BASE, 0]], normal(3, 2), np.array([2, 0, 0, -2, 2])
    y = run(store, x, slots, shares=shares, owners=owners, addend=addend)
    for row, owner in enumerate(owners):
        terms = [
            share * added(store, x[row], slot)
            for slot, share in zip(slots[owner], shares[owner], strict=True)
        ]
        np.testing.assert_allclose(y[row], addend[row] + sum(terms), atol=2e-5)


@pytest.mark.parametrize("shape", [(), (4, 3)])
def test_one_slot_may_own_the_whole_call(shape):
    store, x = Store(SITES, RANKS), normal(*shape, 37)
    np.testing.assert_allclose(run(store, x, [[0]], None), added(store, x, 0), atol=2e-5)


def test_no_rows():
    store = Store(SITES, RANKS)
    assert run(store, normal(0, 3, 37), np.zeros((0, 1)), -3).shape == (0, 3, 58)
    assert run(store, normal(2, 0, 37), [[0], [1]], -3).shape == (2, 0, 58)


@pytest.mark.parametrize("slot", [ROUTED, len(RANKS)])
def test_a_number_that_is_no_slot_is_an_error(slot):
    with pytest.raises(Exception, match="out of data bounds"):
        run(Store(SITES, RANKS), normal(1, 37), [[slot]])
