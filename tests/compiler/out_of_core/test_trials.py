"""Graphs that run without a copy of their tables give the same answers. Here every table counts as large."""

import numpy as np
import onnx_ir as ir
import pytest

import tensorsmith
from tensorsmith.compiler import out_of_core
from tensorsmith.compiler.out_of_core.feeding import without_large_tables
from tensorsmith.compiler.trial import trial_engine
from tensorsmith.compiler.validation import opening
from tensorsmith.compiler.validation.again import validate_again
from tensorsmith.errors import ArtifactError, GateError, InputError
from tensorsmith.passes.quantize_tables import QuantizeTables, TablePlan
from tensorsmith.passes.recognise import Recognise
from tensorsmith.progress import Progress
from tests.graphs import run_standard
from tests.onnx_files import normal, open_proto, parse
from tests.towers import GRAPH, read_json, tower_batch, tower_logits, tower_weights, write_tower


@pytest.fixture(autouse=True)
def all_large(monkeypatch):
    monkeypatch.setattr(out_of_core, "SMALLEST_BYTES", 0)
    monkeypatch.setattr(out_of_core, "TOGETHER_BYTES", 0)
    monkeypatch.setattr(opening, "MOST_WHOLE_BYTES", 0)


def recognised(proto, folder):
    return Recognise(from_onnx=True)(open_proto(proto, folder).export()).model


@pytest.mark.parametrize("format", ["fp32", "fp16", "fp16+int8", "int8", "int4", "int2"])
def test_a_trial_is_fed_its_rows(tmp_path, format):
    model = recognised(parse(GRAPH, **tower_weights()), tmp_path)
    model = QuantizeTables(TablePlan(format, {}))(model).model
    assert {each.name for each in without_large_tables(model).lookups.values()} == {"users", "films"}
    batch = tower_batch(9)
    with trial_engine(model, tmp_path) as engine:
        np.testing.assert_allclose(
            engine.run(batch)["logits"], run_standard(model, batch)["logits"], atol=1e-5
        )
        with pytest.raises(InputError, match="'users' got the id 50"):
            engine.run(batch | {"user": np.full(9, 50)})


def test_ids_that_come_from_another_table(tmp_path):
    text = """g (int64[n] x) => (float[n, 3] y) {
        a = Gather(first, x) best = ArgMax<axis = 1, keepdims = 0>(a) y = Gather(second, best)
    }"""
    first, second, x = normal(90, 11), normal(11, 3), np.array([89, 0, 7])
    with trial_engine(recognised(parse(text, first=first, second=second), tmp_path), tmp_path) as engine:
        np.testing.assert_array_equal(engine.run({"x": x})["y"], second[first[x].argmax(1)])


def test_the_reference_casts_only_the_rows_that_it_reads(tmp_path):
    text = "g (int64[n] x) => (float[n, 129] y) { wide = Cast<to = 1>(table) y = Gather(wide, x) }"
    table, x = normal(5000, 129).astype(np.float16), np.array([4999, -2, 7])
    source = open_proto(parse(text, table=table), tmp_path)
    assert source.export().graph.initializers["table"].dtype == ir.DataType.FLOAT16
    assert source.reads_tables
    np.testing.assert_array_equal(source.run({"x": x})["y"], table[x].astype(np.float32))


@pytest.mark.parametrize(
    "passes",
    [{}, {"place_tables": {"access_log": "log.npz"}}],
)
def test_validation_leaves_tables_in_their_files(tmp_path, passes):
    np.savez(tmp_path / "log.npz", **tower_batch(40))
    out = tensorsmith.compile(write_tower(tmp_path, passes=passes, targets=["cpu", "onnx"]), tmp_path / "out")
    for record in read_json(out / "validation.json")["targets"].values():
        assert opening.LEFT_IN_FILES in record["data"]["notes"]
    batch = tower_batch(5)
    np.testing.assert_allclose(tensorsmith.load(out).run(batch)["logits"], tower_logits(batch), atol=1e-5)

    file = out / "cpu" / ("0.table" if passes else "model.onnx.data")
    file.write_bytes(file.read_bytes()[:-1] + b"\x55")
    with pytest.raises(ArtifactError, match="altered"):
        validate_again(out, None, None, "cpu", Progress())


@pytest.mark.parametrize("format", ["int2", "by_use"])
def test_blame_names_the_table(tmp_path, format):
    np.savez(tmp_path / "log.npz", **tower_batch(40))
    passes = {
        "quantize_tables": {"default": "fp16", "tables": {"films": format}},
        "place_tables": {"access_log": "log.npz"},
    }
    with pytest.raises(GateError, match=r"in the table 'films'.*\nWith it in fp32, the gates pass"):
        tensorsmith.compile(
            write_tower(tmp_path, passes=passes, validate={"max_abs_error": 0.004}), tmp_path / "out"
        )
