"""A table in a table file gives the very bits of a plain one, whatever its layout and the state of its cache."""

import os
import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import onnx_ir as ir
import pytest

from tensorsmith.dialect.embedding_bag import Lookup
from tensorsmith.dialect.table_formats import ROW_FORMATS
from tensorsmith.errors import InputError
from tensorsmith.runtime.executors.cpu import CpuExecutor
from tests.graphs import Sketch, run_standard
from tests.runtime.kernels.native import open_native
from tests.stored_tables import (
    add_inputs,
    add_table,
    build,
    finish,
    one_table,
    open_model,
    random_table,
    shuffled,
)

ROWS = 701
TIERED = shuffled(ROWS, 300, pinned=101, cached=50)
LAYOUTS = [
    shuffled(ROWS, ROWS, interleaved=True),
    TIERED,
    shuffled(ROWS, 20, pinned=203, cached=7, interleaved=True),
    shuffled(ROWS, 0, pinned=0),
]


def uneven_bags():
    """Empty bags at both ends and within, and one that is longer than a round."""
    rng = np.random.default_rng(1)
    ids = np.r_[0, ROWS - 1, 3, 3, rng.integers(0, ROWS, 1300)]
    return {
        "ids": ids,
        "narrow": ids[:60].reshape(5, 4, 3).astype(np.int32),
        "offsets": np.array([0, 0, 2, 4, 4, 9, 1200, len(ids), len(ids)]),
        "weights": rng.normal(size=len(ids)).astype(np.float32),
    }


def every_pooling(feeds, tables, layout):
    """All poolings of each of `tables`, which maps a format and a dim to rows, in one node."""
    g = Sketch()
    inputs, lookups = add_inputs(g, feeds), []
    for (format, dim), array in tables.items():
        name = f"{format} {dim}"
        bags = Lookup(
            name, add_table(g, name, array, layout), inputs["ids"], dim, format, offsets=inputs["offsets"]
        )
        lookups += [
            replace(bags, ids=inputs["narrow"], offsets=None),
            replace(bags, ids=inputs["narrow"], offsets=None, pooling="sum"),
            replace(bags, pooling="sum", weights=inputs["weights"]),
            replace(bags, pooling="mean", padding=3, beside_previous=True),
            replace(bags, pooling="max", padding=3, last_offset=True),
        ]
    return finish(g, lookups)


def same_bits(actual, expected):
    assert actual.keys() == expected.keys()
    for name, array in expected.items():
        np.testing.assert_array_equal(actual[name].view(np.int32), array.view(np.int32), name, strict=True)


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    """For some formats, the plain model and the artifacts of each layout, which every vector path reads."""

    def of(formats):
        rng, feeds = np.random.default_rng(0), uneven_bags()
        tables = {(each, dim): random_table(rng, each, dim, ROWS) for each in formats for dim in (3, 37, 272)}
        folders = [tmp_path_factory.mktemp("stored") for _ in LAYOUTS]
        records = [
            build(every_pooling(feeds, tables, each), at) for each, at in zip(LAYOUTS, folders, strict=True)
        ]
        return feeds, every_pooling(feeds, tables, None), list(zip(folders, records, strict=True))

    return {"one": of(ROW_FORMATS), "mixed": of(["by_use"])}


@pytest.mark.usefixtures("each_path")
def test_every_format_pooling_and_layout_gives_the_plain_bits(built):
    feeds, plain, artifacts = built["one"]
    expected = open_native(plain)(feeds)
    for folder, record in artifacts:
        assert not (folder / "cpu/model.onnx.data").exists()
        executor = CpuExecutor(folder, record, 1)
        same_bits(executor.run(feeds), expected)
        same_bits(executor.run(feeds), expected)


@pytest.mark.usefixtures("each_path")
def test_mixed_formats_equal_their_definition_whatever_the_budget(built, tmp_path):
    feeds, plain, artifacts = built["mixed"]
    expected = open_model(plain, tmp_path).run(feeds)
    for name, defined in run_standard(plain, feeds).items():
        np.testing.assert_allclose(expected[name], defined, rtol=1e-4, atol=2e-3, strict=True)
    for folder, record in artifacts:
        same_bits(CpuExecutor(folder, record, 2).run(feeds), expected)


@pytest.mark.parametrize("rows", [0, 1, ROWS])
def test_slices_and_empty_batches_beside_a_plain_table(rows, tmp_path):
    rng = np.random.default_rng(0)
    array, other = random_table(rng, "int8", 21, rows), random_table(rng, "fp32", 5, 1000)

    def model(layout):
        g = Sketch()
        ids = g.input("ids", ["bags", "size"], np.int64)
        part = Lookup("t", add_table(g, "t", array, layout), ids, 21, "int8", first_row=40, total_rows=1000)
        lookups = [replace(part, pooling=each, padding=41) for each in ("none", "sum", "mean", "max")]
        return finish(g, [*lookups, Lookup("u", add_table(g, "u", other, None), ids, 5, pooling="sum")])

    executor, plain = (
        open_model(model(shuffled(rows, 9, pinned=4, cached=7)), tmp_path),
        open_native(model(None)),
    )
    for shape in [(90, 3), (0, 3), (2, 0)]:
        feeds = {"ids": rng.integers(0, 1000, shape)}
        feeds["ids"][:2, :2] = np.array([[40, 41], [41, 41]])[: shape[0], : shape[1]]
        same_bits(executor.run(feeds), plain(feeds))


def test_a_row_wider_than_a_page(tmp_path):
    table, ids = random_table(np.random.default_rng(0), "fp32", 9001, 40), np.arange(80) % 40
    executor = open_model(one_table(table, shuffled(40, 5, pinned=1, cached=7)), tmp_path)
    np.testing.assert_array_equal(executor.run({"ids": ids})["y0"], table[ids])


@pytest.mark.parametrize("bad", [-1, ROWS, 1 << 32, -(1 << 63)])
def test_the_first_bad_id_is_named(bad, tmp_path):
    table = random_table(np.random.default_rng(0), "fp32", 9, ROWS)
    executor, ids = open_model(one_table(table, TIERED), tmp_path, threads=3), np.ones(9000, np.int64)
    ids[7000], ids[7001:] = bad, 9999
    with pytest.raises(InputError) as caught:
        executor.run({"ids": ids})
    assert str(caught.value) == (
        f"table 't' got an id out of range from input 'ids': position [7000] is {bad}. "
        "Valid ids are 0 to 700 (a table of 701 rows)"
    )
    np.testing.assert_array_equal(executor.run({"ids": np.arange(ROWS)})["y0"], table)


def test_many_callers_share_a_small_cache_and_one_staging_slot(tmp_path):
    rng = np.random.default_rng(0)
    table = random_table(rng, "fp32", 33, ROWS)
    executor = open_model(one_table(table, TIERED), tmp_path, threads=3)
    batches = [(rng.zipf(1.3, 5000) + 37 * number) % ROWS for number in range(24)]
    with ThreadPoolExecutor(6) as pool:
        for ids, outputs in zip(
            batches, pool.map(lambda ids: executor.run({"ids": ids}), batches), strict=True
        ):
            np.testing.assert_array_equal(outputs["y0"], table[ids])
    counts = executor.stats()["tables"]["t"]
    assert counts["hits"] + counts["misses"] == 24 * 5000
    assert min(counts["evictions"], counts["cache_hits"], counts["pinned_hits"]) > 0


@pytest.mark.skipif(
    "asan" in os.environ.get("LD_PRELOAD", ""), reason="the sanitizer's own locks outlive a fork"
)
@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_child_that_is_forked_in_the_middle_of_a_run_serves(tmp_path):
    table, ids = random_table(np.random.default_rng(0), "fp32", 8, ROWS), np.arange(40_000) * 7 % ROWS
    executor, stop = open_model(one_table(table, TIERED), tmp_path), threading.Event()
    executor.run({"ids": ids})

    def keep_running():
        while not stop.is_set():
            executor.run({"ids": ids})

    with ThreadPoolExecutor(1) as pool:
        pool.submit(keep_running)
        try:
            for _ in range(3):
                stop.wait(0.003)
                if not (child := os.fork()):
                    try:
                        signal.signal(signal.SIGALRM, signal.SIG_DFL)
                        signal.alarm(10)
                        os._exit(
                            not np.array_equal(executor.run({"ids": ids[:ROWS]})["y0"], table[ids[:ROWS]])
                        )
                    finally:
                        os._exit(2)
                assert os.waitpid(child, 0)[1] == 0
        finally:
            stop.set()


def test_a_session_that_was_given_no_tables_says_so(tmp_path):
    record = build(one_table(np.ones((ROWS, 3), np.float32), TIERED), tmp_path)
    CpuExecutor(tmp_path, record, 1)
    with pytest.raises(Exception, match="table 't' is in a table file"):
        open_native(ir.load(tmp_path / record.model))
