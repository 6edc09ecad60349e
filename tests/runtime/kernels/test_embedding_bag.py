"""The native EmbeddingBag equals its standard definition, and names bad input."""

import re
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from tensorsmith.dialect import embedding_bag
from tensorsmith.dialect.embedding_bag import Lookup
from tensorsmith.dialect.table_formats import ROW_FORMATS
from tensorsmith.runtime.kernels import INPUT_ERROR_PREFIX
from tests.graphs import Sketch, run_standard
from tests.runtime.kernels.native import open_native
from tests.stored_tables import random_table

ROWS = 37


def bags(feeds, dims=(5,), rows=ROWS, format="fp32", **fields):
    """One node, with a table for each of `dims`. Of `feeds`, only the names, types and ranks count."""
    rng, g = np.random.default_rng(0), Sketch()
    inputs = {
        name: g.input(name, [f"{name}{axis}" for axis in range(array.ndim)], array.dtype)
        for name, array in feeds.items()
    }
    tables = [g.named(f"t{i}", random_table(rng, format, dim, rows)) for i, dim in enumerate(dims)]
    lookups = [
        Lookup(table.name, table, dim=dim, format=format, source="ids", **inputs, **fields)
        for table, dim in zip(tables, dims, strict=True)
    ]
    return g.finish(**{f"y{i}": y for i, y in enumerate(embedding_bag.write(g, lookups))})


def compare(feeds, threads=1, atol=2e-5, **fields):
    model = bags(feeds, **fields)
    actual = open_native(model, threads)(feeds)
    for name, expected in run_standard(model, feeds).items():
        np.testing.assert_allclose(actual[name], expected, rtol=1e-5, atol=atol, strict=True, err_msg=name)


def refusal(feeds, threads=1, **fields):
    run = open_native(bags(feeds, **fields), threads)
    with pytest.raises(Exception, match=f"INVALID_ARGUMENT.*{INPUT_ERROR_PREFIX}") as caught:
        run(feeds)
    return str(caught.value).partition(INPUT_ERROR_PREFIX)[2]


@pytest.mark.usefixtures("each_path")
@pytest.mark.parametrize("format", ROW_FORMATS)
@pytest.mark.parametrize("pooling", ["none", "sum", "weighted", "mean", "max"])
def test_every_format_and_pooling(format, pooling):
    # The last row comes up too, since a partial vector there could read past the table.
    ids = np.array([0, 3, ROWS - 1, 3, 3, 9, 9, 20, 1, ROWS - 1, 5, 3])
    cases = [({"ids": ids.reshape(2, 2, 3).astype(np.int32)}, {"padding": 3})]
    if pooling != "none":
        offsets = np.array([0, 0, 3, 5, 5, 12, 12])
        cases.append(({"ids": ids, "offsets": offsets.astype(np.int32)}, {}))
        cases.append(({"ids": ids, "offsets": offsets}, {"padding": 3, "last_offset": True}))
    for feeds, fields in cases:
        if pooling == "weighted":
            feeds["weights"] = np.linspace(-2, 1.5, 12, dtype=np.float32).reshape(feeds["ids"].shape)
        mode = "sum" if pooling == "weighted" else pooling
        compare(feeds, dims=(1, 7, 18, 64, 253), format=format, pooling=mode, **fields)


@pytest.mark.usefixtures("each_path")
def test_every_half_decodes_exactly():
    halves = np.arange(1 << 16, dtype=np.uint16).view(np.float16).reshape(-1, 64)
    g = Sketch()
    lookup = Lookup("t", g.named("t", halves), g.input("ids", ["n"], np.int64), 64, format="fp16")
    run = open_native(g.finish(y=embedding_bag.write(g, [lookup])[0]))
    np.testing.assert_array_equal(run({"ids": np.arange(len(halves))})["y"], halves.astype(np.float32))


@pytest.mark.parametrize("pooling", ["sum", "mean", "max"])
def test_no_ids_and_no_bags(pooling):
    for shape in [(0, 3), (2, 0)]:
        compare({"ids": np.zeros(shape, np.int64)}, pooling=pooling)
    for count, last_offset in [(0, False), (2, False), (1, True)]:
        feeds = {"ids": np.zeros(0, np.int64), "offsets": np.zeros(count, np.int64)}
        compare(feeds, pooling=pooling, last_offset=last_offset)


def test_one_id_without_an_axis_and_none_at_all():
    compare({"ids": np.array(4)})
    compare({"ids": np.zeros((0, 2), np.int64)})


@pytest.mark.usefixtures("each_path")
def test_uneven_bags_from_prefetched_tables_on_many_threads():
    rng = np.random.default_rng(1)
    feeds = {"ids": rng.integers(0, 9000, 6000), "offsets": np.sort(np.r_[0, rng.integers(900, 6000, 400)])}
    fields = {"dims": (64, 35), "rows": 9000, "format": "int8", "pooling": "mean"}
    compare(feeds, threads=3, **fields)
    model = bags(feeds, **fields)
    alone, run = open_native(model)(feeds), open_native(model, threads=3)
    with ThreadPoolExecutor(4) as pool:
        for outputs in pool.map(run, [feeds] * 12):
            np.testing.assert_equal(outputs, alone)


def test_rows_beyond_four_gibibytes(tmp_path):
    rows = (1 << 24) + 5
    table = np.memmap(tmp_path / "sparse", np.float32, "w+", shape=(rows, 64))
    table[-1] = np.arange(64)
    g = Sketch()
    lookup = Lookup("t", g.input("t", [rows, 64]), g.input("ids", [1], np.int32), 64)
    run = open_native(g.finish(y=embedding_bag.write(g, [lookup])[0]))
    np.testing.assert_array_equal(run({"t": table, "ids": np.array([rows - 1], np.int32)})["y"], table[-1:])
    (tmp_path / "sparse").unlink()


@pytest.mark.usefixtures("each_path")
@pytest.mark.parametrize("bad", [-1, 9000, 1 << 32, -(1 << 63), (1 << 63) - 1])
def test_the_first_bad_id_is_named(bad):
    ids = np.ones((500, 20), np.int64)
    ids[300, 1], ids[301:] = bad, 9999
    assert refusal({"ids": ids}, threads=3, rows=9000, dims=(16, 9), pooling="sum") == (
        f"table 't0' got an id out of range from input 'ids': position [300, 1] is {bad}. "
        "Valid ids are 0 to 8999 (a table of 9000 rows)"
    )


def test_minus_one_is_not_padding_and_the_session_lives_on():
    good = {"ids": np.array([[1, 2]], np.int32)}
    model = bags(good, pooling="sum")
    run = open_native(model)
    with pytest.raises(Exception, match=re.escape("position [0, 1] is -1")):
        run({"ids": np.array([[1, -1]], np.int32)})
    np.testing.assert_allclose(run(good)["y0"], run_standard(model, good)["y0"])


@pytest.mark.parametrize(
    ("offsets", "last_offset", "detail"),
    [
        ([1, 2], False, "position [0] is 1. The first offset must be 0"),
        ([0, 3, 2], False, "position [2] is 2. Valid offsets there are 3 (the one before) to 4"),
        ([0, -1], False, "position [1] is -1. Valid offsets there are 0"),
        ([0, 5], False, "position [1] is 5. Valid offsets there are 0 (the one before) to 4"),
        ([0, 3], True, "position [1] is 3. The last offset must be 4"),
        ([], True, "there are none"),
        ([], False, "there are none"),
        ([[0, 1]], False, "their shape is [1, 2]"),
    ],
)
def test_bad_offsets_are_named(offsets, last_offset, detail):
    feeds = {"ids": np.arange(4), "offsets": np.array(offsets, np.int64)}
    message = refusal(feeds, pooling="sum", last_offset=last_offset)
    assert message.startswith(
        f"table 't0' got bad offsets in 'offsets' for the ids from input 'ids': {detail}"
    )


@pytest.mark.parametrize(
    ("feeds", "detail"),
    [
        ({"ids": np.zeros((1, 2), np.float32)}, "must be int32 or int64"),
        ({"ids": np.array(1)}, "pooling needs an axis"),
        ({"ids": np.ones((2, 2), np.int64), "offsets": np.array([0])}, "must have one axis"),
        ({"ids": np.ones((2, 3), np.int64), "weights": np.ones((2, 2), np.float32)}, "of the ids, [2, 3]"),
    ],
)
def test_wrong_types_and_shapes_are_named(feeds, detail):
    assert detail in refusal(feeds, pooling="sum")


def test_a_table_that_does_not_fit_its_format_is_refused():
    g = Sketch()
    lookup = Lookup("t", g.named("t", np.zeros((4, 8), np.uint8)), g.input("ids", [1], np.int64), 8, "int8")
    with pytest.raises(Exception, match="type and width of its format"):
        open_native(g.finish(y=embedding_bag.write(g, [lookup])[0]))({"ids": np.array([3])})


@pytest.mark.usefixtures("each_path")
@pytest.mark.parametrize("rows", [0, 1, 900])
def test_lookups_side_by_side(rows):
    rng, g = np.random.default_rng(0), Sketch()
    lookups = [
        Lookup(
            format,
            g.named(format, random_table(rng, format, dim, ROWS)),
            g.input(f"{format} ids", [f"{format} rows", 3], np.int64),
            dim,
            format,
            "mean",
            beside_previous=beside,
        )
        for format, dim, beside in [
            ("int4", 5, False),
            ("int8", 64, True),
            ("fp16", 3, True),
            ("fp32", 9, False),
        ]
    ]
    model = g.finish(**dict(zip("yz", embedding_bag.write(g, lookups), strict=True)))
    feeds = {each.ids.name: rng.integers(0, ROWS, (rows, 3)) for each in lookups}
    run = open_native(model, 2)
    for name, expected in run_standard(model, feeds).items():
        np.testing.assert_allclose(run(feeds)[name], expected, atol=2e-5, strict=True)
    with pytest.raises(Exception, match=rf"table 'fp16' got ids for \[{rows + 1}\] rows"):
        run(feeds | {"fp16 ids": np.zeros((rows + 1, 3), np.int64)})


@pytest.mark.usefixtures("each_path")
@pytest.mark.parametrize("pooling", ["none", "sum", "mean", "max"])
def test_a_slice_of_a_table_pools_its_own_rows_and_knows_the_whole(pooling):
    ids = np.array([[0, 3, 99], [40, 3, 41], [41, 41, 41], [76, 77, 39], [76, 50, 60]])
    for rows, format in [(ROWS, "fp32"), (ROWS, "int4"), (0, "int8")]:
        fields = {"rows": rows, "format": format, "first_row": 40, "total_rows": 100, "pooling": pooling}
        compare({"ids": ids}, dims=(7, 67), padding=41, **fields)
        for bad in (-1, 100, np.iinfo(np.int64).min):
            assert f"is {bad}. Valid ids are 0 to 99" in refusal({"ids": np.array([[40, bad]])}, **fields)


def test_a_slice_that_is_prefetched():
    ids = np.random.default_rng(2).integers(0, 9000, (50, 9))
    compare({"ids": ids}, dims=(35,), rows=3000, first_row=2500, total_rows=9000, pooling="mean")
