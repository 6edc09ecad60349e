from dataclasses import replace

import numpy as np
import onnx_ir as ir
import pytest

from tensorsmith.artifact.table_file import stored_bytes
from tensorsmith.dialect import embedding_bag
from tensorsmith.dialect.embedding_bag import Lookup
from tensorsmith.dialect.table_formats import ROW_FORMATS
from tensorsmith.dialect.table_layout import Layout, PlacedTensor
from tensorsmith.errors import RecipeError
from tensorsmith.graph import files
from tensorsmith.graph.tensors import RowTensor, take_rows
from tensorsmith.passes.place_tables.use import Bags, Use
from tensorsmith.passes.quantize_tables import QuantizeTables, TablePlan
from tensorsmith.passes.quantize_tables.by_use import Demand, choose_mixes
from tests.graphs import Sketch, run_standard
from tests.onnx_files import normal


def skewed(rows, lookups=20_000, seed=0):
    rng = np.random.default_rng(seed)
    return np.bincount(rng.permutation(rows)[rng.zipf(1.3, lookups).clip(max=rows) - 1], minlength=rows)


def model_of(tables, **poolings):
    g = Sketch()
    each = [
        Lookup(
            name,
            g.weight(name, table if isinstance(table, RowTensor) else ir.Tensor(table)),
            g.input(f"{name}_ids", ["n", "m"], np.int64),
            table.shape[1],
            pooling=poolings.get(name, "sum"),
        )
        for name, table in tables.items()
    ]
    return g.finish(**dict(zip(tables, embedding_bag.write(g, each), strict=True)))


def narrow(tables, counts, ratio=None, **poolings):
    use = {name: each if isinstance(each, Use) else Use.from_counts(each) for name, each in counts.items()}
    narrowing = QuantizeTables(TablePlan("by_use", {}, ratio), use=use)
    return narrowing(model_of(tables, **poolings)).model, narrowing


def decoded(model, tables):
    return run_standard(
        model, {f"{name}_ids": np.arange(len(each))[:, None] for name, each in tables.items()}
    )


def stored(model):
    return {each.name: each.table.const_value for each in embedding_bag.read(model.graph[0])}


@pytest.mark.parametrize(("dim", "ratio"), [(32, None), (37, None), (64, 11), (13, 4)])
def test_the_files_reach_the_ratio_however_they_are_placed(dim, ratio):
    table, counts = normal(5003, dim), skewed(5003, 200_000)
    model, narrowing = narrow({"t": table}, {"t": counts}, ratio)
    order = Use.from_counts(counts).hottest()
    sizes = [
        stored_bytes(PlacedTensor(stored(model)["t"], layout), "by_use", dim)
        for layout in (Layout(order), Layout(order, 0), Layout(order[:50], 300, 20))
    ]
    assert (ratio or 8) <= table.nbytes / max(sizes) < 1.05 * (ratio or 8)
    assert narrowing.log.stored[0].bytes_after == pytest.approx(max(sizes), rel=0.01)


def test_hot_rows_are_wide_and_unseen_rows_still_work():
    table, counts = normal(3001, 37), skewed(3001)
    model, narrowing = narrow({"t": table}, {"t": counts})
    errors = np.square(decoded(model, {"t": table})["t"] - table).mean(1) / table.var()
    assert narrowing.log.stored[0].error == pytest.approx(np.sqrt(errors.mean()), rel=0.05)
    assert errors[np.argsort(-counts)[:10]].max() < 1e-4
    assert 0.03 < errors[counts == 0].mean() < 0.13
    assert np.average(errors, weights=counts) < 0.1 * errors[counts == 0].mean()

    (breakdown,) = narrowing.log.by_use
    tags = stored(model)["t"].numpy()[:, 0]
    assert (breakdown.unseen, breakdown.formats[-1].format) == (np.sum(counts == 0), "int2")
    for share in breakdown.formats:
        own = tags == ROW_FORMATS.index(share.format)
        assert (share.rows, share.lookups) == (own.sum(), counts[own].sum())


def test_a_tiny_hot_table_stays_wide_whatever_its_scale():
    tables = {"large": normal(4000, 32), "tiny": normal(9, 32) / 100}
    _, narrowing = narrow(tables, {"large": skewed(4000), "tiny": np.full(9, 2000)})
    assert {share.format for share in narrowing.log.by_use[1].formats} <= {"int8", "fp16"}
    assert 8 * sum(each.bytes_after for each in narrowing.log.stored) <= 4009 * 32 * 4


def test_rows_that_are_averaged_with_many_others_get_fewer_bytes():
    table = normal(3000, 32)
    use = replace(Use.from_counts(skewed(3000, 200_000)), bags=Bags(np.arange(40), np.array([0, 20, 40])))
    _, narrowing = narrow(
        {"summed": table, "averaged": table}, {"summed": use, "averaged": use}, averaged="mean"
    )
    summed, averaged = (each.bytes_after for each in narrowing.log.stored)
    assert summed > 1.2 * averaged


def test_a_lower_ratio_widens_the_unseen_rows_too():
    _, narrowing = narrow({"t": normal(3000, 32)}, {"t": skewed(3000)}, ratio=4)
    assert narrowing.log.by_use[0].formats[-1].format == "int4"


@pytest.mark.parametrize("dim", [1, 3, 12])
def test_short_rows_are_kept_wider_with_the_reason(dim):
    table, counts = normal(3000, dim), skewed(3000)
    model, narrowing = narrow({"t": table}, {"t": counts})
    assert "rows are too short" in narrowing.log.declined[0].reason
    hottest = counts.argmax()
    np.testing.assert_allclose(decoded(model, {"t": table})["t"][hottest], table[hottest], atol=0.02)


def test_a_ratio_out_of_reach_says_what_can_be_had():
    with pytest.raises(RecipeError, match=r"ratio of 12 is out of reach.*only 9\.\d+ times"):
        narrow({"t": normal(3000, 32)}, {"t": skewed(3000)}, ratio=12)


@pytest.mark.parametrize(
    ("factor", "counted", "kept"), [(1e6, 1, "int8"), (np.nan, 1, "fp32"), (1, 0, "int8")]
)
def test_a_table_that_cannot_be_mixed_is_kept_wider_at_no_cost_to_the_others(factor, counted, kept):
    tables = {"good": normal(3000, 32), "odd": normal(3000, 32) * np.float32(factor)}
    _, narrowing = narrow(tables, dict.fromkeys(["good", "odd"][: 1 + counted], skewed(3000)))
    assert [each.precision for each in narrowing.log.stored] == ["by_use", kept]
    assert [f"kept wider, in {kept}" in each.reason for each in narrowing.log.declined] == [True]
    assert len(narrowing.log.by_use[0].formats) > 1


def test_a_table_that_the_log_never_read_and_one_of_zeros():
    tables = {"unread": normal(500, 64), "zeros": np.zeros((500, 64), np.float32)}
    found = decoded(narrow(tables, {"unread": np.zeros(500, int), "zeros": skewed(500)})[0], tables)
    assert np.corrcoef(found["unread"].ravel(), tables["unread"].ravel())[0, 1] > 0.93
    assert not found["zeros"].any()


def test_the_spill_is_compact_and_blame_reuses_it(tmp_path):
    table, reads = normal(6000, 64), []

    def rows(start, stop):
        reads.append(start)
        return table[start:stop]

    tables = {"a": RowTensor(rows, ir.DataType.FLOAT, table.shape), "b": normal(300, 64)}
    model, narrowing = narrow(tables, {"a": skewed(6000, 3000), "b": skewed(300)})
    expected = stored(model)["a"].numpy()
    files.spill(model, tmp_path / "spilled")
    assert (tmp_path / "spilled").stat().st_size < expected.nbytes / 3
    ids = np.random.default_rng(0).integers(0, 6000, 900)
    np.testing.assert_array_equal(take_rows(stored(model)["a"], ids), expected[ids])
    reads.clear()
    alone = narrowing.restricted(["a"])(model_of(tables)).model
    np.testing.assert_array_equal(stored(alone)["a"].numpy(), expected)
    assert not reads
    assert stored(alone)["b"].dtype == ir.DataType.FLOAT


def test_the_plan_of_a_billion_rows_holds_only_those_that_were_seen():
    use = Use(np.arange(1000) * 5_000_000, np.arange(1000, 0, -1))
    (mix,) = choose_mixes([Demand("t", 5 * 10**9, 64, use, np.ones(1000), 1.0)], 5 * 10**9 * 32)
    assert mix.ids.tolist() == use.rows.tolist()
    assert mix.breakdown.formats[-1].rows == 5 * 10**9 - 1000
