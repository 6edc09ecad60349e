import numpy as np
import pytest

from tensorsmith.dialect import embedding_bag
from tensorsmith.dialect.embedding_bag import Lookup
from tensorsmith.errors import RecipeError
from tensorsmith.graph import tensors
from tensorsmith.graph.files import weight_bytes
from tensorsmith.passes.quantize_tables import QuantizeTables, TablePlan
from tests.graphs import Sketch, run_standard
from tests.onnx_files import normal

FORMATS = ["fp16", "fp16+int8", "int8", "int4", "int2"]


def lookups(**tables):
    g = Sketch()
    ids = g.input("ids", ["n"], np.int64)
    each = [
        Lookup(name, g.named(f"{name}.weight", table), ids, table.shape[1]) for name, table in tables.items()
    ]
    return g.finish(**dict(zip(tables, embedding_bag.write(g, each), strict=True)))


def round_trip(table, format):
    narrowing = QuantizeTables(TablePlan(format, {}))
    return run_standard(narrowing(lookups(t=table)).model, {"ids": np.arange(len(table))})["t"], narrowing.log


@pytest.mark.parametrize(("format", "bits", "share"), [("int8", 8, 0.98), ("int4", 4, 0.9), ("int2", 2, 0.6)])
@pytest.mark.parametrize("dim", [37, 64])
def test_searched_ranges_beat_min_to_max(format, bits, share, dim):
    table = np.random.default_rng(0).standard_t(5, (500, dim)).astype(np.float32) + 0.5
    low, step = table.min(1, keepdims=True), np.ptp(table, axis=1, keepdims=True) / (2**bits - 1)
    plain = np.square(np.rint((table - low) / step) * step + low - table).sum(1)
    ours = np.square(round_trip(table, format)[0] - table).sum(1)
    assert ours.sum() < share * plain.sum()
    assert (ours < 1.02 * plain).all()


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize(("rows", "tolerance"), [(300, 1e-3), (5000, 0.05)], ids=["all rows", "a sample"])
def test_the_logged_error_is_that_of_the_decoded_table(format, rows, tolerance):
    table = normal(rows, 13)
    found, log = round_trip(table, format)
    error = np.linalg.norm(found - table) / np.linalg.norm(table)
    assert log.stored[0].error == pytest.approx(error, rel=tolerance)


def test_zeros_have_no_error_and_a_table_left_alone_has_none_logged():
    narrowing = QuantizeTables(TablePlan("int8", {"wide": "fp32"}))
    narrowing(lookups(zeros=np.zeros((4, 8), np.float32), wide=normal(4, 8)))
    assert [each.error for each in narrowing.log.stored] == [0, None]


def test_the_residual_makes_fp16_a_hundred_times_truer():
    table = normal(40, 19)
    fp16, both = (np.abs(round_trip(table, format)[0] - table).max() for format in ("fp16", "fp16+int8"))
    assert 0 < both < fp16 / 100


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("dim", [1, 7])
def test_constant_and_zero_rows_come_back(format, dim):
    table = np.array([[0.0], [3.25], [-0.1], [1e-42]], np.float32).repeat(dim, 1)
    np.testing.assert_allclose(round_trip(table, format)[0], table, rtol=1e-3, atol=1e-30)


@pytest.mark.parametrize(
    ("format", "factor", "kept"),
    [
        ("fp16", 1e6, "fp32"),
        ("fp16+int8", 1e6, "fp32"),
        ("int4", 1e6, "int8"),
        ("int2", 1e-8, "int8"),
        ("int8", np.nan, "fp32"),
    ],
)
def test_a_table_that_does_not_fit_is_kept_wider_with_the_reason(format, factor, kept):
    table = normal(9, 16) * np.float32(factor)
    found, log = round_trip(table, format)
    np.testing.assert_allclose(found, table, atol=0.02 * np.nan_to_num(factor))
    assert log.stored[0].precision == kept
    assert f"kept wider, in {kept}" in log.declined[0].reason


def test_each_table_has_its_own_precision_and_size():
    model = lookups(
        user=normal(100, 64), item_a=normal(100, 64), item_b=normal(100, 64), other=normal(100, 64)
    )
    narrowing = QuantizeTables(TablePlan("int8", {"item_b": "int2", "item_*": "int4", "user": "fp16"}))
    assert weight_bytes(narrowing(model).model) == 100 * (128 + 36 + 20 + 72)
    assert [entry.precision for entry in narrowing.log.stored] == ["fp16", "int4", "int2", "int8"]


def test_a_name_that_matches_nothing_gives_the_nearest():
    with pytest.raises(RecipeError, match=r"'usr' matches no table\. The nearest is 'user'"):
        QuantizeTables(TablePlan("int8", {"usr": "fp16"})).check_names(
            lookups(item=normal(3, 4), user=normal(3, 4))
        )


def test_chunks_give_the_same_rows_as_the_whole(monkeypatch):
    table = normal(301, 13)
    whole = round_trip(table, "int4")[0]
    monkeypatch.setattr(tensors, "CHUNK_ELEMENTS", 100)
    narrowed = QuantizeTables(TablePlan("int4", {}))(lookups(t=table)).model
    (stored,) = (value.const_value for value in narrowed.graph.initializers.values())
    np.testing.assert_array_equal(np.concatenate(list(tensors.chunks(stored))), stored.numpy())
    assert np.abs(whole - table).max() < 0.5
