"""A budget is a bound, is used, and goes where it saves misses. No table is read to place it."""

import json
import re

import numpy as np
import onnx_ir as ir
import pytest

from tensorsmith import RecipeError
from tensorsmith.artifact.table_file import PROCESS_BYTES, resident_bytes, rows_in_page
from tensorsmith.dialect import embedding_bag
from tensorsmith.dialect.embedding_bag import Lookup
from tensorsmith.dialect.table_formats import ROW_FORMATS
from tensorsmith.dialect.table_layout import layout_of
from tensorsmith.graph.tensors import RowTensor
from tensorsmith.passes.place_tables import Ask, place_tables
from tensorsmith.passes.place_tables.counting import UseCounter, readers
from tensorsmith.passes.split import Ask as SplitAsk
from tensorsmith.passes.split import split
from tensorsmith.signature import Signature
from tests.graphs import Sketch

SIZES = {"busy": (1_000_003, 24), "idle": (1_000_003, 24), "small": (53, 7)}


def tables(sizes=SIZES):
    g = Sketch()
    lookups = [
        Lookup(
            name,
            g.weight(name, RowTensor(None, ir.DataType.FLOAT, shape)),
            g.input(f"{name}_ids", ["batch", "items"], np.int64),
            shape[1],
            pooling="sum",
        )
        for name, shape in sizes.items()
    ]
    return g.finish(y=g.Concat(*embedding_bag.write(g, lookups), axis=1))


def logged(model, **ids):
    counter = UseCounter(model)
    counter.add({f"{name}_ids": each for name, each in ids.items()}, 0, 1)
    return counter.finish()


def skewed(rows, items):
    return np.random.default_rng(items).zipf(1.15, (500, items)) % rows * 7919 % rows


@pytest.fixture(scope="module")
def use():
    return logged(tables(), busy=skewed(1_000_003, 30), idle=skewed(1_000_003, 2), small=skewed(53, 3))


def layouts(model):
    return {lookup.name: layout_of(lookup.table) for lookup, *_ in readers(model.graph).values()}


def needs(model):
    lookups = [each for each, *_ in readers(model.graph).values() if layout_of(each.table)]
    own = sum(resident_bytes(each.table.const_value, each.format, each.dim) for each in lookups)
    return own + PROCESS_BYTES * any(layout_of(each.table).tiered for each in lookups)


@pytest.mark.parametrize("memory", [60_000, 900_000, 30 << 20, 150 << 20])
@pytest.mark.parametrize("with_log", [False, True])
def test_the_budget_is_kept_and_used(use, memory, with_log):
    model = tables()
    log = place_tables([[model]], Ask(memory, use=use if with_log else {}))
    assert 0.97 * memory < needs(model) == log.resident_bytes <= memory
    placed = layouts(model)
    assert not placed["small"].tiered
    assert (log.hit_rate is None) == (log.curve == []) == (not with_log)
    if not with_log:
        assert placed["idle"].pinned in (0, None) and not len(placed["idle"].order)
    elif memory == 900_000:
        busy = placed["busy"]
        assert busy.pinned > 100 and busy.pinned + busy.cached > 3 * placed["idle"].cached
        np.testing.assert_array_equal(busy.order[: busy.pinned], use["busy"].hottest()[: busy.pinned])
    elif memory == 30 << 20:
        assert all(placed[name].cached > 10 * len(use[name].rows) for name in ("busy", "idle"))


@pytest.mark.parametrize("sizes", [SIZES, {"small": (53, 7)}, {"vast": (3 * 10**9, 5)}])
def test_the_minimum_is_named_and_is_just_enough(use, sizes):
    with pytest.raises(RecipeError, match="minimum is") as raised:
        place_tables([[tables(sizes)]], Ask(1, use=use))
    least = int(re.search(r"memory: (\d+)", str(raised.value))[1])
    with pytest.raises(RecipeError, match=f"minimum is {least} bytes"):
        place_tables([[tables(sizes)]], Ask(least - 1, use=use))
    model = tables(sizes)
    assert place_tables([[model]], Ask(least, use=use)).minimum == needs(model) == least


def test_the_curve_runs_from_the_minimum_to_all_resident_through_the_budget(use):
    log = json.loads(json.dumps(place_tables([[tables()]], Ask(900_000, use=use)).to_json()))
    for curve in (log["curve"], log["tables"][0]["curve"]):
        memory, rates = np.array([[point["memory"], point["hit_rate"]] for point in curve]).T
        assert (np.diff(memory) > 0).all() and (np.diff(rates) > -0.01).all()
        assert rates[0] < 0.4 and rates[-1] == 1
    assert log["curve"][0]["memory"] == log["minimum"]
    assert {"memory": 900_000, "hit_rate": log["hit_rate"]} in log["curve"]
    # All the rows of the log fit, and yet the estimate counts those that only its later part has.
    assert 0.5 < log["hit_rate"] < 0.85
    for memory in (log["curve"][-1]["memory"], None):
        model = tables()
        place_tables([[model]], Ask(memory, use=use))
        assert not any(each.tiered for each in layouts(model).values())


def test_each_rank_has_the_budget_for_its_own_rows():
    model = tables({"busy": SIZES["busy"]})
    use = logged(model, busy=skewed(1_000_003, 30))
    shards = split(model, SplitAsk(tables=2), signature=Signature((), ()), decoder=None, use=use).shards
    log = place_tables([[shard] for shard in shards], Ask(500_000, use=use))
    assert [each.rank for each in log.tables] == [0, 1] and log.tables[1].first_row == log.tables[0].rows
    assert sum(each.lookups for each in log.tables) == 15_000
    hottest = use["busy"].hottest()
    for shard, each in zip(shards, log.tables, strict=True):
        assert 480_000 < needs(shard) <= 500_000
        own = hottest[(hottest >= each.first_row) & (hottest < each.first_row + each.rows)]
        np.testing.assert_array_equal(layouts(shard)["busy"].order[:20] + each.first_row, own[:20])


def test_rows_of_mixed_formats_are_paged_within_each():
    random, formats = np.random.default_rng(0), ("fp32", "fp16")
    sizes = [rows_in_page(format, 100) for format in formats]
    members = random.permutation(40 * sum(sizes)).reshape(40, -1)
    stored = np.zeros((members.size, 401), np.uint8)
    stored[members[:, sizes[0] :], 0] = ROW_FORMATS.index("fp16")
    g = Sketch()
    lookup = Lookup("t", g.named("t", stored), g.input("t_ids", ["batch", 9], np.int64), 100, "by_use", "sum")
    model = g.finish(y=embedding_bag.write(g, [lookup])[0])
    bags = members[random.integers(0, 40, (2000, 1)), random.integers(0, sum(sizes), (2000, 9))]
    use = logged(model, t=bags)
    tiered = model.clone()
    assert place_tables([[tiered]], Ask(90_000, use=use)).resident_bytes == needs(tiered) <= 90_000
    place_tables([[model]], Ask(use=use))
    order, cluster = layouts(model)["t"].order, np.argsort(members.ravel()) // sum(sizes)
    for format, size in zip(formats, sizes, strict=True):
        pages = cluster[order[stored[order, 0] == ROW_FORMATS.index(format)]].reshape(-1, size)
        assert np.mean([len(set(page)) for page in pages]) < 1.6


def test_tied_tables_and_ids_from_a_table_are_declined_with_the_reason():
    g = Sketch()
    ids, words = g.input("ids", ["batch"], np.int64), g.named("words", np.ones((50, 4), np.float32))
    (rows,) = embedding_bag.write(g, [Lookup("words", words, ids, 4)])
    best = g.ArgMax(g.MatMul(rows, g.Transpose(words)), axis=1, keepdims=0)
    chained = Lookup("chained", g.named("chained", np.ones((9000, 4), np.float32)), best, 4)
    model = g.finish(y=embedding_bag.write(g, [chained])[0])
    counter = UseCounter(model)
    counter.add({"ids": np.arange(5)})
    known = {"use": counter.finish(), "uncounted": counter.uncounted}
    with pytest.raises(
        RecipeError, match=r"changes nothing.*words: a layer reads.*chained: its ids come from"
    ):
        place_tables([[model.clone()]], Ask(**known))
    log = place_tables([[model]], Ask(50_000, **known))
    assert [(each.action, each.where) for each in log.declined] == [
        ("placed table", "words"),
        ("ordered table", "chained"),
    ]
    assert layouts(model)["words"] is None and layouts(model)["chained"].cached > 100


@pytest.mark.parametrize(
    ("layout", "seconds", "interleaved"),
    [("auto", 0.95, False), ("auto", 0.7, True), ("rows", 0.1, False), ("interleaved", 9, True)],
)
def test_interleaving_is_for_wide_rows_and_a_clear_gain(layout, seconds, interleaved):
    model, timed = tables({"wide": (999, 80), "narrow": (999, 7)}), []

    def timer(format, dim, positions, offsets):
        timed.append((format, dim, len(positions), len(offsets), np.bincount(positions).argmax()))
        return {"rows": 1, "interleaved": seconds}

    use = logged(model, wide=skewed(999, 4), narrow=skewed(999, 4))
    log = place_tables([[model]], Ask(layout=layout, use=use, timer=timer))
    assert [each.interleaved for each in layouts(model).values()] == [interleaved, False]
    assert timed == [("fp32", 80, 2000, 500, 0)] * (layout == "auto")
    assert any(f"{seconds * 1000:.0f} ms interleaved" in note for note in log.notes) == (layout == "auto")
    assert [each.where for each in log.declined] == ["narrow"] * (layout == "interleaved")


def test_a_table_that_the_log_never_reads_says_so():
    model = tables({"read": (999, 7), "unread": (999, 7)})
    use = logged(model, read=skewed(999, 4), unread=np.zeros((500, 0), np.int64))
    (declined,) = place_tables([[model]], Ask(use=use)).declined
    assert declined.where == "unread" and "never looks it up" in declined.reason


def test_a_table_with_no_pinned_row_is_not_said_to_be_interleaved():
    log = place_tables([[tables({"wide": (999, 80)})]], Ask(100_000, "interleaved"))
    assert (log.tables[0].layout, dict(log.applied)) == ("rows", {"tiered tables": 1})
    assert "only pinned rows" in log.declined[0].reason
