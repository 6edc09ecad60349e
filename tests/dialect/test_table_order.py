import numpy as np
import onnx_ir as ir
import pytest

from tensorsmith.compiler.trial import trial_engine
from tensorsmith.dialect import embedding_bag, table_order
from tensorsmith.dialect.embedding_bag import Lookup
from tensorsmith.dialect.standard import lower
from tensorsmith.dialect.table_formats import ROW_FORMATS, row_bytes
from tensorsmith.dialect.table_layout import Layout, PlacedTensor
from tensorsmith.dialect.table_order import Arrangement
from tensorsmith.errors import InputError
from tests.graphs import Sketch, run_standard
from tests.lowerings import compile_for_gpu, lowered, runner
from tests.mixed_tables import encoded, mixed_table

ROWS, DIM = 301, 13
ORDER = np.random.default_rng(1).permutation(ROWS)[:120]
EVERY_ID = {"ids": np.arange(ROWS)[::-1].copy()}


@pytest.fixture(autouse=True)
def short_bands(monkeypatch):
    monkeypatch.setattr(table_order, "BAND_ROWS", 37)


def lookup_model(stored, format, order=None, dim=DIM, **fields):
    g = Sketch()
    tensor = ir.Tensor(stored) if order is None else PlacedTensor(ir.Tensor(stored), Layout(order))
    lookup = Lookup("t", g.weight("t", tensor), g.input("ids", ["n"], np.int64), dim, format, **fields)
    return g.finish(y=embedding_bag.write(g, [lookup])[0])


def on_gpu_graph(model, feeds):
    return runner(lowered(model).model)(feeds)


def table_weights(model):
    return {name: v.const_value for name, v in model.graph.initializers.items() if name.startswith("t")}


@pytest.mark.parametrize("run", [run_standard, on_gpu_graph])
@pytest.mark.parametrize("order", [None, ORDER])
@pytest.mark.parametrize("formats", [ROW_FORMATS, ("int2",), ("fp16", "int4")])
def test_each_row_is_decoded_in_its_own_format(run, order, formats):
    stored, values = mixed_table(ROWS, DIM, formats)
    model = lookup_model(stored, "by_use", order)
    np.testing.assert_allclose(run(model, EVERY_ID)["y"], values[::-1], atol=1e-6)
    assert run(model, {"ids": np.zeros(0, np.int64)})["y"].shape == (0, DIM)


@pytest.mark.parametrize("run", [run_standard, on_gpu_graph])
@pytest.mark.parametrize("format", ["fp32", "fp16", "int4"])
def test_a_layout_changes_no_answer(run, format):
    stored = encoded(mixed_table(ROWS, DIM)[1], format)[0].view(
        {"fp32": "f4", "fp16": "f2"}.get(format, "u1")
    )
    plain, placed = (run(lookup_model(stored, format, order), EVERY_ID)["y"] for order in (None, ORDER))
    np.testing.assert_array_equal(placed, plain)


def test_rows_are_stored_in_the_layouts_order():
    values = mixed_table(ROWS, DIM)[1]
    rows, _ = table_weights(lower(lookup_model(values, "fp32", ORDER))).values()
    np.testing.assert_array_equal(rows.numpy(), values[[*ORDER, *np.setdiff1d(np.arange(ROWS), ORDER)]])


def test_no_padding_is_stored():
    stored, _ = mixed_table(ROWS, DIM)
    weights = table_weights(lower(lookup_model(stored, "by_use", ORDER)))
    rows = sum(row_bytes(ROW_FORMATS[tag], DIM) for tag in stored[:, 0])
    assert sum(each.nbytes for each in weights.values()) == rows + 2 * ROWS


@pytest.mark.parametrize("run", [run_standard, on_gpu_graph])
@pytest.mark.parametrize(("first", "end"), [(40, 170), (300, 301), (7, 7)])
def test_a_slice_gives_zeros_for_the_other_rows(run, first, end):
    stored, values = mixed_table(ROWS, DIM)
    order = ORDER[end - first > ORDER]
    model = lookup_model(stored[first:end], "by_use", order, first_row=first, total_rows=ROWS)
    values[:first] = values[end:] = 0
    np.testing.assert_allclose(run(model, EVERY_ID)["y"], values[::-1], atol=1e-6)


@pytest.mark.parametrize("bad", [-1, ROWS])
def test_a_bad_id_names_the_table_and_its_range(bad, tmp_path):
    model = lookup_model(mixed_table(ROWS, DIM)[0], "by_use", ORDER)
    with (
        trial_engine(model, tmp_path, "onnx") as engine,
        pytest.raises(InputError, match=f"table 't' got the id {bad},.*0 to 300"),
    ):
        engine.run({"ids": np.array([3, bad])})


def test_any_run_of_a_part_or_of_the_map_agrees_with_the_whole():
    stored, _ = mixed_table(ROWS, DIM)
    arranged = Arrangement(PlacedTensor(ir.Tensor(stored), Layout(ORDER)), len(ROW_FORMATS))
    parts, positions = [arranged.part(tag) for tag in range(6)], arranged.map(ir.DataType.INT32)
    np.testing.assert_array_equal(np.concatenate([each.numpy() for each in parts])[positions.numpy()], stored)
    for tensor in (*parts, positions):
        whole = tensor.numpy()
        pieces = [tensor.rows(at, min(at + 11, len(whole))) for at in range(0, len(whole), 11)]
        np.testing.assert_array_equal(np.concatenate(pieces), whole)


def test_tensorrt_keeps_it_compact():
    stored, values = mixed_table(8000, 64, ("fp16", "int8", "int4", "int2"))
    model = lowered(lookup_model(stored, "by_use", ORDER, dim=64), "fp16").model
    np.testing.assert_allclose(runner(model)(EVERY_ID)["y"], values[EVERY_ID["ids"]], atol=5e-3)
    rows = sum(row_bytes(ROW_FORMATS[tag], 64) for tag in stored[:, 0])
    assert compile_for_gpu(model).weight_bytes < 1.1 * (rows + 4 * len(stored))
