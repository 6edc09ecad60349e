"""Sharded tables give PyTorch's answers, refuse the same ids on every rank, and are spread evenly."""

from dataclasses import replace
from typing import get_args

import numpy as np
import onnx_ir as ir
import pytest
import torch
from torch.nn import functional as F

from tensorsmith import InputError, RecipeError
from tensorsmith.dialect import collectives, embedding_bag, linear
from tensorsmith.dialect.embedding_bag import Lookup
from tensorsmith.dialect.standard import lower
from tensorsmith.dialect.table_formats import TableFormat
from tensorsmith.graph.builder import replace_node
from tensorsmith.graph.checking import check
from tensorsmith.graph.tensors import RowTensor
from tensorsmith.passes.place_tables import Use
from tensorsmith.passes.place_tables.counting import count_use
from tensorsmith.passes.quantize_tables import QuantizeTables, TablePlan
from tensorsmith.passes.split import Ask, split
from tensorsmith.passes.split.joining import join
from tensorsmith.passes.split.tables.placement import Table, place
from tensorsmith.runtime.executors.cpu import CpuExecutor
from tensorsmith.signature import Signature
from tensorsmith.targets import BUILDERS
from tests.graphs import Sketch, op_types, run_standard
from tests.runtime.kernels.native import open_native

RANDOM = np.random.default_rng(0)
LARGE = RANDOM.normal(size=(101, 7)).astype(np.float32) - 3
"""Mostly negative, so that a zero from another shard would spoil a maximum."""
SMALL = RANDOM.normal(size=(5, 3)).astype(np.float32) - 3
PADDING = 60
BATCH = {
    "grid": np.array([[0, 100, 50], [60, 60, 60], [99, 60, 98], [1, 1, 2]], np.int32),
    "flat": np.array([3, 97, 60, 60, 100, 0, 33, 34, 60, 67]),
    "starts": np.array([0, 0, 2, 4, 5, 10]),
    "shares": np.linspace(-2, 1.5, 10, dtype=np.float32),
    "few": np.array([[4, 0], [1, 1], [2, 3], [0, 0]]),
}


def shard(model, places, use=None):
    return split(model, Ask(tables=places), signature=Signature((), ()), decoder=None, use=use)


def features():
    g = Sketch()
    axes = {"grid": ["batch", 3], "starts": ["bags"], "few": ["batch", "items"]}
    x = {name: g.input(name, axes.get(name, ["ids"]), array.dtype) for name, array in BATCH.items()}
    grid = Lookup("large", g.named("large", LARGE), x["grid"], 7, padding=PADDING, source="grid")
    flat = replace(grid, ids=x["flat"], offsets=x["starts"], source="flat")
    few = Lookup("small", g.named("small", SMALL), x["few"], 3, pooling="max", source="few")
    modes = ("sum", "max", "mean")
    beside = [replace(grid, pooling=mode, beside_previous=mode != "sum") for mode in modes]
    rows, joined = embedding_bag.write(g, [grid, *beside, replace(few, beside_previous=True)])
    # A reader stands between the two nodes, which must still share their collectives.
    outputs = {"rows": g.Neg(rows), "joined": joined}
    bags = {mode: replace(flat, pooling=mode) for mode in modes}
    bags["weighted"] = replace(flat, pooling="sum", weights=x["shares"], last_offset=True, padding=-1)
    return g.finish(**outputs, **dict(zip(bags, embedding_bag.write(g, list(bags.values())), strict=True)))


def in_pytorch(batch):
    x = {name: torch.from_numpy(array) for name, array in batch.items()}
    large, small, modes = torch.from_numpy(LARGE), torch.from_numpy(SMALL), ("sum", "max", "mean")
    pooled = [F.embedding_bag(x["grid"], large, mode=mode, padding_idx=PADDING) for mode in modes]
    flat = x["flat"], large, x["starts"]
    return {
        "rows": -F.embedding(x["grid"], large),
        "joined": torch.cat([*pooled, F.embedding_bag(x["few"], small, mode="max")], 1),
        **{mode: F.embedding_bag(*flat, mode=mode, padding_idx=PADDING) for mode in modes},
        "weighted": F.embedding_bag(
            *flat, mode="sum", per_sample_weights=x["shares"], include_last_offset=True
        ),
    }


def assert_gives(model, batch, expected):
    for found in (run_standard(model, batch), open_native(model)(batch)):
        assert list(found) == list(expected)
        for name, array in expected.items():
            np.testing.assert_allclose(found[name], np.asarray(array), 1e-5, 1e-5, err_msg=name, strict=True)


def kinds(model):
    return [collectives.read(node).kind for node in model.graph if collectives.matches(node)]


def table_bytes(model):
    nodes = filter(embedding_bag.matches, model.graph)
    return sum(t.const_value.nbytes for t in {each.table for n in nodes for each in embedding_bag.read(n)})


@pytest.mark.parametrize("places", [2, 3, 4])
def test_every_kind_of_bag_equals_pytorch(places):
    result = shard(features(), places)
    assert all(kinds(each) == ["sum", "max"] for each in result.shards)
    assert sum(map(table_bytes, result.shards)) == LARGE.nbytes + SMALL.nbytes
    check(lower(join(result)))
    assert_gives(join(result, places - 1), BATCH, in_pytorch(BATCH))


def test_no_rows():
    batch = {name: array[: name == "starts"] for name, array in BATCH.items()}
    expected = {
        "rows": (0, 3, 7),
        "joined": (0, 24),
        "sum": (1, 7),
        "max": (1, 7),
        "mean": (1, 7),
        "weighted": (0, 7),
    }
    assert_gives(join(shard(features(), 2)), batch, {name: np.zeros(s, "f") for name, s in expected.items()})


@pytest.mark.parametrize("format", get_args(TableFormat)[1:])
def test_every_format(format):
    model = QuantizeTables(TablePlan(format, {}))(features()).model
    assert_gives(join(shard(model, 3)), BATCH, run_standard(model, BATCH))


@pytest.mark.parametrize("target", ["cpu", "onnx"])
def test_every_rank_refuses_a_bad_id_with_the_whole_range(tmp_path, target):
    for number, alone in enumerate(shard(features(), 2).shards):
        for node in list(filter(collectives.matches, alone.graph)):
            replace_node(node, [node.inputs[0]])
        folder = tmp_path / str(number)
        folder.mkdir()
        executor = CpuExecutor(folder, BUILDERS[target](alone, folder / target, lambda _: None), 1)
        executor.run(BATCH)
        for name, bad, last in [("grid", 101, 100), ("flat", -1, 100), ("few", 5, 4), ("few", -5, 4)]:
            ids = BATCH[name].copy()
            ids.flat[2] = bad
            with pytest.raises(InputError, match=rf" {bad}[.,] .*Valid ids are 0 to {last} "):
                executor.run(BATCH | {name: ids})


def test_whole_tables_of_any_pooling_share_one_collective():
    g = Sketch()
    ids, tables = g.input("ids", ["batch", 3], np.int64), [LARGE, LARGE[::-1].copy()]
    first, second = (
        Lookup(f"t{n}", g.named(f"t{n}", each), ids, 7, pooling="max") for n, each in enumerate(tables)
    )
    result = shard(g.finish(y=embedding_bag.write(g, [first, replace(second, beside_previous=True)])[0]), 2)
    assert [op_types(each) for each in result.shards] == [["EmbeddingBag", "AllReduce"]] * 2
    assert [rank.holds for rank in result.record.ranks] == [["table t0"], ["table t1"]]
    expected = np.concatenate([each[BATCH["grid"]].max(1) for each in tables], 1)
    assert_gives(join(result), {"ids": BATCH["grid"].astype(np.int64)}, {"y": expected})


def chained():
    g = Sketch()
    ids = g.Mod(g.input("user", ["batch"], np.int64), g.ints(101))
    (first,) = embedding_bag.write(g, [Lookup("large", g.named("large", LARGE), ids, 7)])
    best = g.ArgMax(g.Slice(first, g.ints(0), g.ints(5), g.ints(1)), axis=1, keepdims=0)
    best.shape = ir.Shape(["batch"])
    return g.finish(y=embedding_bag.write(g, [Lookup("small", g.named("small", SMALL), best, 3)])[0])


def test_ids_that_come_from_another_table_wait_for_it():
    result, user = shard(chained(), 2), np.arange(90, 290, 7)
    assert kinds(result.shards[0]) == ["sum", "sum"]
    assert_gives(join(result), {"user": user}, {"y": SMALL[LARGE[user % 101, :5].argmax(1)]})


def test_use_is_counted_through_arithmetic_and_without_padding():
    use = count_use(chained(), [{"user": np.array([3, 104])}, {"user": np.array([100])}])
    assert list(use) == ["large"]
    assert (use["large"].rows.tolist(), use["large"].counts.tolist()) == ([3, 100], [2, 1])
    use = count_use(features(), [BATCH])
    assert use["small"].counts.tolist() == [3, 2, 1, 1, 1]
    # Of the table's eight lookups, one is not pooled and one has no padding.
    assert use["large"].counts[use["large"].rows == PADDING] == 4 + 3


def test_busy_tables_are_kept_apart_and_none_is_read():
    def unreadable(start, stop):
        raise AssertionError("a table was read")

    g = Sketch()
    ids = g.input("ids", ["batch"], np.int64)
    tables = [g.weight("table", RowTensor(unreadable, ir.DataType.FLOAT, (900, 8))) for _ in range(4)]
    outputs = embedding_bag.write(
        g, [Lookup(name, each, ids, 8) for name, each in zip("abcd", tables, strict=True)]
    )
    model = g.finish(y=g.Sum(*outputs))
    for busy in ("ab", "ac", "ad"):
        use = {name: Use.from_counts(np.full(900, 50 if name in busy else 1)) for name in "abcd"}
        for rank in shard(model, 2, use).record.ranks:
            assert sorted(each.removeprefix("table ") in busy for each in rank.holds) == [False, True]
    assert len(shard(model, 3).shards) == 3


@pytest.mark.parametrize("stages", [1, 2])
def test_a_tied_table_is_not_copied(stages):
    g = Sketch()
    table = g.named("words", LARGE)
    (x,) = embedding_bag.write(g, [Lookup("words", table, g.input("ids", ["batch"], np.int64), 7)])
    x = linear.write(g, linear.Linear(x, g.named("mix", LARGE[:7]), (linear.Part("mix", 7),), 7))
    model = g.finish(y=linear.write(g, linear.Linear(x, table, (linear.Part("head", 101),), 7)))
    with pytest.raises(RecipeError, match="a layer reads it too"):
        split(model, Ask(tables=2, pipeline=stages), signature=Signature((), ()), decoder=None)


@pytest.mark.parametrize("seed", range(12))
def test_each_row_has_one_place_and_places_are_even(seed):
    random = np.random.default_rng(seed)
    places, tables = int(random.integers(2, 6)), []
    for rows in [5000, *(10 ** random.uniform(0, 4, random.integers(12))).astype(int).tolist()]:
        use = Use.from_counts(1 + 1000 // np.arange(1, rows + 1)) if seed % 2 else None
        tables.append(Table(rows, int(random.integers(8, 99)), random.uniform(1, 9) * min(rows, 50), use))
    placement = place(tables, places)
    for table, held in zip(tables, placement.held, strict=True):
        assert sorted(row for rows in held for row in rows) == list(range(table.rows))
    sizes = np.array([table.row_bytes for table in tables]) @ [
        list(map(len, each)) for each in placement.held
    ]
    assert sizes.max() <= 1.1 * sizes.mean()
    assert seed % 2 or max(placement.load_shares) <= 1.2 / places


def test_the_hot_rows_of_two_tables_go_to_different_places():
    use = Use.from_counts(1000 // np.arange(1, 1001))
    placement = place([Table(1000, 64, 1.0, use), Table(1000, 8, 1.0, use)], 2)
    assert [[0 in rows for rows in held] for held in placement.held] == [[True, False], [False, True]]
    assert placement.load_shares == pytest.approx((0.5, 0.5))
