"""`place_tables` from a recipe to an engine, and what is said of a log that is wrong."""

import json
import re
from contextlib import contextmanager

import numpy as np
import pytest
import yaml
from tokenizers import Tokenizer, models, pre_tokenizers

import tensorsmith
from tensorsmith import RecipeError
from tensorsmith.compiler import out_of_core, pipeline, placing
from tensorsmith.compiler.data import access_log
from tensorsmith.compiler.data.access_log import open_log
from tensorsmith.compiler.data.log_sample import sample_log
from tensorsmith.compiler.data.windows import pools
from tensorsmith.compiler.evidence import SEEN_ROWS
from tensorsmith.compiler.export.source import Preprocessing
from tensorsmith.compiler.pipeline import compile_recipe
from tensorsmith.compiler.placing import ONNX_UNBOUNDED
from tensorsmith.errors import DataError
from tensorsmith.progress import Progress
from tensorsmith.signature import Axis, Signature, TensorSpec
from tests.onnx_files import normal, parse

ROWS, USERS = 20_011, 97
WEIGHTS = {"items": normal(ROWS, 19), "users": normal(USERS, 19)}
BY_USE = {"quantize_tables": {"default": "by_use", "ratio": 3}}
GRAPH = """
    ranker (int64[batch, n] history, int64[batch] user, float[batch, 19] dense) => (float[batch, 19] y) {
        axis = Constant <value_ints = [1]> ()
        two = Constant <value_int = 2> ()
        rows = Gather(items, history)
        pooled = ReduceSum <keepdims = 0> (rows, axis)
        household = Div(user, two)
        own = Gather(users, household)
        y = Sum(pooled, own, dense)
    }
"""


def traffic(seed, count=400):
    random = np.random.default_rng(seed)
    history = random.zipf(1.2, (count, 9)) % ROWS * 7919 % ROWS
    return {"history": history, "user": random.integers(0, 2 * USERS, count)}


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "model.onnx").write_bytes(parse(GRAPH, **WEIGHTS).SerializeToString())
    (tmp_path / "log").mkdir()
    for number in range(5):
        np.savez(tmp_path / f"log/part{number}.npz", **traffic(number), label=np.zeros(400))
    return tmp_path


def write(folder, passes=None, targets=("cpu",), **keys):
    recipe = {
        "model": {"onnx": "model.onnx"},
        "axes": {"batch": {"opt": 2, "max": 4}, "n": {"opt": 3, "max": 5}},
        "passes": {"place_tables": keys} | (passes or {}),
        "targets": list(targets),
    }
    (folder / "recipe.yaml").write_text(yaml.safe_dump(recipe))
    return folder / "recipe.yaml"


def build(folder, *arguments, **options):
    artifact = tensorsmith.compile(write(folder, *arguments, **options), folder / "artifact")
    return json.loads((artifact / "manifest.json").read_text())


def check_answers(engine, batch, tolerance=1e-5):
    batch = batch | {"dense": normal(len(batch["user"]), 19)}
    expected = (
        WEIGHTS["items"][batch["history"]].sum(1) + WEIGHTS["users"][batch["user"] // 2] + batch["dense"]
    )
    np.testing.assert_allclose(engine.run(batch)["y"], expected, atol=tolerance)


def test_a_placed_model_keeps_its_answers_and_hits_as_estimated(folder):
    manifest = build(folder, targets=["cpu", "onnx"], access_log=str(folder / "log"), memory="160 KiB")
    log = manifest["passes"][-1]
    items, users = sorted(log["tables"], key=lambda table: table["name"])
    assert (items["order"], items["lookups"], users["pinned_rows"]) == ("co-access", 18_000, None)
    assert ONNX_UNBOUNDED in log["notes"] and str(folder) not in json.dumps(manifest)
    with tensorsmith.load(folder / "artifact", target="onnx") as engine:
        check_answers(engine, traffic(9))
    with tensorsmith.load(folder / "artifact") as engine:
        for seed in range(10, 60):
            check_answers(engine, traffic(seed, 20))
        counts = engine.stats()["tables"]["items"]
        assert counts["hits"] / (counts["hits"] + counts["misses"]) == pytest.approx(
            items["hit_rate"], abs=0.05
        )
        check_answers(engine, {"history": np.arange(ROWS).reshape(-1, 1), "user": np.arange(ROWS) % 194})


def test_the_log_feeds_the_id_and_how_it_is_cut_does_not_change_its_counts(folder, monkeypatch):
    first = build(folder, access_log="log")
    assert "20,000 lookups in 2,000 rows of log" in first["passes"][-1]["notes"][0]
    monkeypatch.setattr(access_log, "PART_ELEMENTS", 777)
    np.savez(folder / "log/part4.npz", **traffic(4), dense=normal(400, 19))
    second = build(folder, access_log="log")
    assert second["passes"][-1] == first["passes"][-1]
    assert second["id"] != first["id"] and second["sources"]["log"] != first["sources"]["log"]


@pytest.mark.parametrize("passes", [{}, BY_USE])
def test_the_minimum_that_a_refusal_names_compiles(folder, passes):
    keys = {"access_log": "log"} if passes else {}
    with pytest.raises(RecipeError, match=r"recipe.yaml:\d+: .*the minimum is") as raised:
        build(folder, passes, memory="1 KiB", **keys)
    least = int(re.search(r"minimum is (\d+) bytes", str(raised.value))[1])
    assert build(folder, passes, memory=least, **keys)["passes"][-1]["resident_bytes"] == least
    with tensorsmith.load(folder / "artifact") as engine:
        check_answers(engine, traffic(9), 2 if passes else 1e-5)
        assert engine.stats()["tables"]["items"]["misses"] > 100


@pytest.mark.parametrize("passes", [BY_USE, {"quantize_tables": {"default": "int4"}, "split": {"tables": 2}}])
def test_a_small_budget_is_refused_before_tables_are_encoded(folder, monkeypatch, passes):
    monkeypatch.setattr(pipeline, "check_tools", lambda recipe: None)

    def refusal():
        titles = []

        class Stages(Progress):
            def stage(self, title, total=None):
                titles.append(title)
                return super().stage(title, total)

        with pytest.raises(RecipeError, match="the minimum is") as raised:
            compile_recipe(write(folder, passes, access_log="log", memory=1000), folder / "out", Stages())
        return str(raised.value), "Encode the tables" in titles

    message, encoded = refusal()
    assert not encoded
    monkeypatch.setattr(placing, "_foreseeable", lambda *_: False)
    assert refusal() == (message, True)


def test_without_validation_data_the_gates_see_the_logs_ids(folder):
    np.savez(folder / "log/part0.npz", **traffic(0, 0))
    np.savez(folder / "log/part1.npz", **traffic(1), dense=np.full((400, 19), np.nan))
    build(folder, BY_USE, access_log="log")
    data = json.loads((folder / "artifact/validation.json").read_text())["targets"]["cpu"]["data"]
    assert data["description"].startswith("128 rows of the access log") and not data["synthetic"]
    assert data["notes"] == ["log: 'dense' is missing or not finite, so synthetic values stand in", SEEN_ROWS]
    kept = np.load(folder / "artifact/sample.npz")
    logged = {tuple(row) for seed in range(1, 5) for row in traffic(seed)["history"]}
    histories = [tuple(row) for name in kept if name.endswith("input.0") for row in kept[name]]
    assert histories and logged.issuperset(histories)


def test_a_sample_of_the_log_keeps_ids_with_their_offsets(tmp_path):
    specs = (
        TensorSpec("ids", "int64", ("n",), offsets="ends"),
        TensorSpec("scale", "float32", ("n",), offsets="ends"),
        TensorSpec("ends", "int64", ("bounds",), 0, last_offset=True),
        TensorSpec("dense", "float32", ("batch", 2), 0),
    )
    axes = {"batch": Axis(1, 2, 2), "bounds": Axis(2, 3, 3), "n": Axis(1, 9, 9)}
    np.savez(tmp_path / "log.npz", ids=[5, 6, 7, 8], ends=[0, 0, 3, 4])
    data = sample_log(tmp_path / "log.npz", "log", Signature(specs, (), axes, True), Preprocessing())
    found = [
        (b["ids"].tolist(), b["ends"].tolist(), b["scale"].shape, b["dense"].shape) for b in data.batches
    ]
    assert found == [([5, 6, 7], [0, 0, 3], (3,), (2, 2)), ([8], [0, 1], (1,), (1, 2))]


def test_a_build_of_padded_rows_fills_its_bar(folder):
    shares = {}

    class Bars(Progress):
        @contextmanager
        def stage(self, title, total=None):
            steps = []
            yield steps.append
            shares[title] = total and sum(steps) / total

    compile_recipe(write(folder, BY_USE, ["cpu", "onnx"], access_log="log"), folder / "artifact", Bars())
    assert shares["Build cpu"] == pytest.approx(1, abs=0.01)
    # It also writes a map.
    assert shares["Build onnx"] == pytest.approx(1.1, abs=0.02)


def test_an_indexed_weight_that_is_no_table_is_said_to_be_outside_the_budget(folder, monkeypatch):
    monkeypatch.setattr(out_of_core, "SMALLEST_BYTES", 4096)
    graph = GRAPH.replace(
        "own = Gather(users, household)", "home = Gather(homes, household) own = Gather(users, home)"
    )
    model = parse(graph, **WEIGHTS, homes=np.arange(1000) % USERS)
    (folder / "model.onnx").write_bytes(model.SerializeToString())
    (declined,) = build(folder, memory="2 MiB")["passes"][-1]["declined"]
    assert declined["where"] == "homes" and "7.8 KiB stay in memory, outside the budget" in declined["reason"]


def spoilt(name, position, value):
    batch = traffic(0)
    batch[name][position] = value
    return batch


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        (spoilt("history", (311, 4), ROWS), rf"row 311: .*history\[311, 4\] is {ROWS}.* 0 to {ROWS - 1}"),
        (spoilt("history", (2, 0), -1), r"row 2: .*is -1"),
        (
            spoilt("user", 399, 194),
            r"row 399: table 'users' gets an id out of range from user: 97\. .* 0 to 96",
        ),
        (traffic(0) | {"histroy": np.zeros(3)}, "unknown input 'histroy'.*Did you mean 'history'"),
        ({"history": traffic(0)["history"]}, "missing input 'user'"),
        (traffic(0) | {"user": np.zeros(7, int)}, "input 'user' has shape"),
        (traffic(0) | {"user": np.full(400, 0.5)}, "input 'user' has dtype float64"),
    ],
)
def test_a_bad_log_names_the_file_and_the_row(folder, monkeypatch, arrays, message):
    monkeypatch.setattr(access_log, "PART_ELEMENTS", 777)
    np.savez(folder / "log/part3.npz", **arrays)
    with pytest.raises(DataError, match=f"part3.npz: {message}"):
        build(folder, access_log="log")


def test_an_id_that_a_mapping_cannot_take_names_its_row(folder):
    graph = GRAPH.replace("Div(user, two)", "Add(user, two)\n mapped = Gather(homes, household)")
    graph = graph.replace("users, household", "users, mapped")
    model = parse(graph, **WEIGHTS, homes=np.arange(ROWS + 2) % USERS)
    (folder / "model.onnx").write_bytes(model.SerializeToString())
    np.savez(folder / "log/part3.npz", **spoilt("user", 123, 10**6))
    with pytest.raises(DataError, match=r"part3.npz: row 123: the model cannot compute its ids"):
        build(folder, access_log="log")


def test_an_empty_log_and_a_model_without_tables_are_refused(folder):
    np.savez(folder / "empty.npz", **traffic(0, 0))
    with pytest.raises(DataError, match=r"empty.npz has no rows"):
        build(folder, access_log="empty.npz")
    dense = parse("m (float[batch, n] x) => (float[batch, n] y) { y = Relu(x) }")
    (folder / "model.onnx").write_bytes(dense.SerializeToString())
    with pytest.raises(RecipeError, match="no embedding table that it may place"):
        build(folder, access_log="log")


def test_a_flat_id_is_named_by_its_bag(tmp_path):
    ids = TensorSpec("ids", "int64", ("n",), id_range=(0, 8), offsets="starts")
    signature = Signature((ids, TensorSpec("starts", "int64", ("batch",), 0)), (), {}, True)
    np.savez(tmp_path / "log.npz", ids=[1, 2, 3, 9, 4], starts=[0, 0, 3, 3, 4])
    with pytest.raises(DataError, match=r"log.npz: row 3: .*ids\[3\] is 9"):
        list(open_log(tmp_path / "log.npz", signature, Preprocessing(), ["ids"], []).parts())


def test_rows_are_counted_where_no_ids_come_from_the_log(tmp_path):
    signature = Signature((TensorSpec("x", "float32", ("batch", 5), 0),), (), {}, True)
    for rows in (9, 0):
        np.savez(tmp_path / f"{rows}.npz", x=np.zeros((rows, 5)))
    log = open_log(tmp_path, signature, Preprocessing(), [], [])
    assert (list(log.parts()), log.count) == ([], 9)


def test_every_text_of_an_encoders_log_is_streamed(tmp_path):
    spec = TensorSpec("input_ids", "int64", ("batch", 1), 0)
    (tmp_path / "log.csv").write_text("text;label\n" + "".join(f"number {n};x\n" for n in range(3000)))
    texts = Preprocessing(lambda texts, _: {"input_ids": np.array([[int(text[7:])] for text in texts])})
    log = open_log(tmp_path / "log.csv", Signature((spec,), (), {"batch": Axis(1, 64, 99)}), texts, [], [])
    assert np.concatenate([part.batch["input_ids"] for part in log.parts()]).ravel().tolist() == [
        *range(3000)
    ]
    assert (log.count, log.noun) == (3000, "texts")


@pytest.mark.parametrize("name", ["log.txt", "log.jsonl", "log.npz"])
def test_no_token_of_a_decoders_log_is_cut_off(tmp_path, monkeypatch, name):
    monkeypatch.setattr(pools, "WHOLE_CHARACTERS", 100)
    tokenizer = Tokenizer(models.WordLevel({"a": 0, "b": 1, "c": 2}, "a"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    ids = np.random.default_rng(0).integers(0, 3, 3000)
    text = " ".join("abc"[each] for each in ids)
    np.savez(tmp_path / "log.npz", input_ids=ids.reshape(2, -1))
    (tmp_path / "log.txt").write_text(text)
    (tmp_path / "log.jsonl").write_text(json.dumps({"text": text}))
    log = access_log.WindowLog(tmp_path / name, 3, 64, {"tokenizer.json": tokenizer.to_str().encode()})
    windows = [part.batch["input_ids"] for part in log.parts()]
    assert max(map(len, windows)) == 64
    np.testing.assert_array_equal(np.concatenate(windows), ids)


@pytest.mark.mpi
@pytest.mark.slow
def test_a_split_is_balanced_by_the_log_and_each_rank_is_bounded(folder):
    manifest = build(folder, {"split": {"tables": 2}}, access_log="log", memory=100_000)
    split, placed = manifest["passes"][-2:]
    assert "by the data" in split["notes"][0]
    assert [table["rank"] for table in placed["tables"] if table["name"] == "items"] == [0, 1]
    with tensorsmith.load(folder / "artifact") as engine:
        check_answers(engine, traffic(9))
        counts = engine.stats()["tables"]["items"]
    assert counts["hits"] > counts["misses"] > 0


@pytest.mark.slow
@pytest.mark.heavy
def test_a_decoder_is_placed_by_its_windows(compiled_decoder, tmp_path):
    _, artifact = compiled_decoder
    np.savez(tmp_path / "log.npz", input_ids=np.random.default_rng(0).zipf(1.5, (30, 40)) % 50)
    keys = {"access_log": "log.npz", "memory": "64KiB"}
    recipe = {"model": {"hf": str(artifact.parent / "model")}, "passes": {"place_tables": keys}}
    (tmp_path / "recipe.yaml").write_text(yaml.safe_dump(recipe))
    placed = tensorsmith.compile(tmp_path / "recipe.yaml", tmp_path / "artifact")
    assert json.loads((placed / "manifest.json").read_text())["passes"][-1]["tables"][0]["lookups"] == 1200
    with tensorsmith.load(artifact) as plain, tensorsmith.load(placed) as engine:
        np.testing.assert_allclose(engine.logits([3, 60, 1, 7]), plain.logits([3, 60, 1, 7]), atol=1e-5)
