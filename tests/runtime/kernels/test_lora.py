"""A native Linear with adapters against the standard definitions of Linear and GroupedLora."""

import numpy as np
import pytest

from tensorsmith.adapters import BASE, INDEX, ROUTED, STORE, Site
from tensorsmith.dialect import grouped_lora, linear
from tensorsmith.dialect.grouped_lora import NO_SITE, GroupedLora, Piece
from tensorsmith.targets.cpu import adapted
from tests.adapter_stores import Store
from tests.graphs import Sketch, op_types, run_standard
from tests.runtime.kernels.native import open_native

INPUTS = 203
SITES = [Site("odd", INPUTS, 171), Site("even", INPUTS, 160), Site("one", INPUTS, 1)]
RANKS = [[3, 8, 1], [0, 1, 0], [13, 0, 2], [0, 0, 0], [4, 6, 5]]
LAYOUTS = {
    "aligned": (Piece(1, 160, 0, 160), Piece(NO_SITE, 32, 0, 32), Piece(1, 128, 32, 160)),
    "ragged": (
        Piece(0, 70, 101, 171),
        Piece(NO_SITE, 6, 0, 6),
        Piece(1, 160, 0, 160),
        Piece(0, 101, 0, 171),
        Piece(2, 1, 0, 1),
    ),
}


def normal(*shape):
    return np.random.default_rng(sum(shape)).standard_normal(shape, np.float32)


def inputs(shape, slots, dtype=np.float16, **optional):
    store = Store(SITES, RANKS, dtype)
    return {"x": normal(*shape, INPUTS), "slots": np.asarray(slots, np.int64), **store.feeds, **optional}


def mixed(rows, k=1):
    return np.random.default_rng(rows).integers(BASE, len(RANKS), (rows, k))


def layer(feeds, layout="ragged", axis=-2, format="fp32", activation="none", with_adapters=True):
    g, pieces = Sketch(), LAYOUTS[layout]
    v = {name: g.input(name, [None] * array.ndim, array.dtype) for name, array in feeds.items()}
    optional = {name: v.get(name) for name in ("shares", "owners", "addend")}
    lora = GroupedLora(v["x"], v["slots"], v[STORE], v[INDEX], pieces, INPUTS, axis, **optional)
    weight, fields = normal(lora.columns, INPUTS), {}
    if format == "int8":
        weight = (weight * 8).clip(-31, 31).astype(np.int8)
        scales = g.constant(np.full((lora.columns, 7), 0.1), np.float32)
        scale = g.constant(2 + np.tanh(normal(INPUTS)), np.float32)
        fields = {"scales": scales, "block_size": 32, "input_precision": "int8", "input_scale": scale}
    parts = tuple(linear.Part(str(piece.site), piece.width) for piece in pieces)
    bias, addend = (
        g.named("bias", normal(lora.columns)),
        grouped_lora.write(g, lora) if with_adapters else None,
    )
    whole = linear.Linear(
        v["x"], g.named("w", weight), parts, INPUTS, bias, addend, activation, format=format, **fields
    )
    return g.finish(y=linear.write(g, whole))


def native(model, threads=1):
    folded = adapted.fold(model)
    assert op_types(folded) == ["Linear"]
    run = open_native(folded, threads)
    return lambda feeds: run(feeds)["y"]


def assert_as_defined(feeds, **options):
    model = layer(feeds, **options)
    expected = run_standard(model, feeds)["y"]
    tolerance = 1e-5 * np.abs(expected).max(initial=0)
    np.testing.assert_allclose(native(model, 2)(feeds), expected, 0, tolerance, equal_nan=False, strict=True)


@pytest.mark.usefixtures("each_path")
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("activation", ["none", "swiglu"])
@pytest.mark.parametrize(("dtype", "format"), [(np.float32, "fp32"), (np.float16, "int8")])
def test_mixed_rows(layout, activation, dtype, format):
    for slots in ([[4]], mixed(211)):
        assert_as_defined(
            inputs([len(slots)], slots, dtype), layout=layout, format=format, activation=activation
        )


@pytest.mark.parametrize(
    ("shape", "axis", "rows"),
    [
        ((7, 19), -3, 7),
        ((19, 7), -2, 7),
        ((2, 7, 3), -3, 7),
        ((5, 3), None, 1),
        ((), None, 1),
        ((0, 3), -3, 0),
        ((7, 0), -3, 7),
    ],
)
def test_the_axis_that_counts_rows(shape, axis, rows):
    assert_as_defined(inputs(shape, mixed(rows) if axis else [[2]]), axis=axis)


@pytest.mark.usefixtures("each_path")
def test_shares_owners_and_an_addend():
    owners = np.random.default_rng(0).integers(-9, 9, 130)
    assert_as_defined(inputs([130], mixed(9, 3), shares=normal(9, 3), owners=owners, addend=normal(130, 338)))


@pytest.mark.usefixtures("each_path")
@pytest.mark.parametrize("format", ["fp32", "int8"])
def test_a_rows_bits_depend_on_neither_other_rows_nor_threads(format):
    feeds = inputs([150], mixed(150, 3), shares=normal(150, 3))
    model = layer(feeds, format=format, activation="swiglu")
    together, alone = native(model, 3)(feeds), native(model)
    for row in range(0, 150, 7):
        one = feeds | {name: feeds[name][[row]] for name in ("x", "slots", "shares")}
        np.testing.assert_array_equal(alone(one)[0], together[row])


def test_rows_without_an_adapter_have_the_bits_of_a_layer_without_any():
    feeds = inputs([6], np.c_[[BASE, 0, 3, 4, BASE, 0]])
    feeds[STORE][0] = np.nan
    found = native(layer(feeds, format="int8"))(feeds)
    plain = native(layer(feeds, format="int8", with_adapters=False))(feeds)
    np.testing.assert_array_equal(found[[0, 2, 4]], plain[[0, 2, 4]])
    assert np.isnan(found[1]).any()
    assert np.isfinite(found[3]).all()


CAPACITY = sum(site.size(13) for site in SITES)


def entry(offset, rank):
    return {INDEX: np.tile([offset, rank], (len(RANKS), len(SITES), 1))}


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"slots": np.c_[[0, 5]]}, "the slot 5. The store has 5"),
        ({"slots": np.c_[[0, ROUTED]]}, "the slot -2"),
        ({"slots": np.c_[[0, 0, 0]]}, "slots for 3 rows. They need 2"),
        ({"owners": np.array([0, 2])}, "the row 2, and slots for 2 rows"),
        ({"owners": np.array([0])}, r"owners that are not int64 \[2\]"),
        ({"shares": normal(2, 2)}, "shares that are not"),
        (entry(-32, 1), "the offset -32"),
        (entry(0, -1), "the offset 0 and the rank -1"),
        (entry(0, 1 << 60), "the offset 0 and the rank"),
        (entry(CAPACITY - SITES[0].size(1) + 1, 1), "the offset"),
        ({INDEX: np.zeros((5, 2, 2), np.int64)}, "an index that lacks site 2"),
        ({INDEX: np.zeros((4, 3, 2), np.int64)}, "an index that is not"),
        ({STORE: np.zeros((5, CAPACITY), np.int8)}, "a store that is not"),
    ],
)
def test_bad_indices_are_refused(change, message):
    feeds = inputs([2], [[0], [4]]) | change
    with pytest.raises(Exception, match=f"tensorsmith input: the adapters of layer 'w' got {message}"):
        native(layer(feeds))(feeds)


@pytest.mark.usefixtures("each_path")
def test_an_adapter_may_end_where_the_store_does():
    feeds = inputs([5], np.full((5, 1), 4)) | entry(CAPACITY - SITES[0].size(3), 3)
    feeds[STORE] = normal(len(RANKS), CAPACITY).astype(np.float16)
    assert_as_defined(feeds)
