"""`auto` through the public interface, on an ONNX recommender."""

import numpy as np
import pytest
import yaml

import tensorsmith
from tensorsmith.artifact.manifest import read_manifest
from tensorsmith.compiler.auto import bench, timing
from tensorsmith.compiler.recipe import load_recipe
from tensorsmith.compiler.validation.batches import BatchExam
from tensorsmith.errors import GateError, RecipeError
from tensorsmith.runtime.timing import measure
from tests.narrowing import error
from tests.onnx_files import normal, parse
from tests.towers import (
    contents,
    read_json,
    tower_batch,
    tower_logits,
    tower_weights,
    write_recipe,
    write_tower,
)

BOTH = {"quantize": "auto", "quantize_tables": "AUTO"}
SMALLEST = BOTH | {"auto": {"goal": "smallest"}}
ONE_FILE = {"validation": "rows.npz"}


@pytest.fixture
def search(tmp_path, monkeypatch):
    """Compiles the tower, and gives the search's log."""
    monkeypatch.setattr(
        BatchExam,
        "time_at_opt",
        lambda self, run, **_: measure(run, [tower_batch(1)], 1, seconds=0, most_runs=5),
    )
    np.savez(tmp_path / "rows.npz", **tower_batch(400))

    def search(passes=SMALLEST, weights=None, data=ONE_FILE, **sections):
        axes = {"batch": {"opt": 50}, "items": {"opt": 4}}
        recipe = write_tower(tmp_path, weights, passes=passes, data=data, axes=axes, **sections)
        return read_manifest(tensorsmith.compile(recipe, tmp_path / "out")).passes[-1]

    return search


def chosen(log):
    return {each["name"]: each["chosen"] for each in log["sensitivity"]}


def size(folder):
    return read_manifest(folder / "out").target_bytes("cpu")


def error_on_new_rows(folder, weights=None):
    batch = tower_batch(300, seed=9)
    with tensorsmith.load(folder / "out") as engine:
        return error(engine.run(batch)["logits"], tower_logits(batch, weights))


def test_the_plan_is_an_ordinary_recipe_that_gives_the_same_engine(search, tmp_path, monkeypatch):
    log = search(validate={"min_cosine": 0.9995}, targets=["cpu", "onnx"])
    assert error_on_new_rows(tmp_path) < np.sqrt(2 * 0.0005)
    assert len(set(chosen(log).values())) > 1
    (plan,) = (each for each in log["plans"] if each["chosen"])
    assert (plan["bytes"], plan["measured"], plan["meets"]) == (size(tmp_path), True, True)
    assert plan["error"] <= log["limit"]
    assert any(each["bytes"] < plan["bytes"] and not each["meets"] for each in log["plans"])

    written = tmp_path / "out/recipe.yaml"
    assert not load_recipe(written).recipe.passes.searched
    assert str(tmp_path) not in written.read_text()
    monkeypatch.setenv("TENSORSMITH_CACHE", str(tmp_path / "empty"))
    again = tensorsmith.compile(written, tmp_path / "again")
    for target in ("cpu", "onnx"):
        assert contents(again / target) == contents(tmp_path / "out" / target)
    text = written.read_text()
    tensorsmith.compile(written, written.parent)
    assert written.read_text() == text


def test_bytes_go_to_what_the_answer_depends_on(search):
    weights = tower_weights()
    weights["first"][:, :12] *= 1e-3
    log = search({**SMALLEST, "quantize": False}, weights, validate={"min_cosine": 0.99995})
    assert chosen(log)["users"] == "int2"
    assert chosen(log)["films"] in ("int8", "fp16")


def test_estimates_agree_with_real_engines(search, tmp_path):
    """One table at a time, and the layers together."""
    log = search(validate={"min_cosine": 0.999})
    errors = {each["name"]: each["errors"] for each in log["sensitivity"]}
    for passes, estimate in (
        ({"quantize_tables": {"tables": {"films": "int2"}}}, errors["films"]["int2"]),
        ({"quantize_tables": {"tables": {"users": "int8"}}}, errors["users"]["int8"]),
        (
            {"quantize": {"weights": "int8"}},
            sum(errors[name]["int8"] for name in ("first", "second", "head")),
        ),
    ):
        out = tensorsmith.compile(
            write_tower(tmp_path, passes=passes, validate={"min_cosine": 0}), tmp_path / "out"
        )
        assert 0.4 < estimate / error_on_new_rows(out.parent) ** 2 < 2.5


def test_fastest_follows_the_measured_costs(search, monkeypatch):
    def only_fp16_is_fast(work, choices, *_):
        return [1.0 if each.format == "fp16" else 2.0 for each in choices]

    monkeypatch.setattr(timing, "time_product", only_fp16_is_fast)
    monkeypatch.setattr(timing, "machine", lambda: ["another"])
    assert set(chosen(search({"quantize": "auto"})).values()) == {"fp16"}


def test_truest_fills_its_size_and_gains_by_it(search, tmp_path):
    errors = []
    for limit in (7500, 11_000):
        search(BOTH | {"auto": {"goal": "truest", "max_size": limit}})
        assert 0.7 * limit < size(tmp_path) <= limit
        errors.append(error_on_new_rows(tmp_path))
    assert errors[1] < errors[0] / 2
    with pytest.raises(GateError, match=r"no plan fits max_size, which is 1000 B.*takes about \d"):
        search(BOTH | {"auto": {"goal": "truest", "max_size": 1000}})


@pytest.mark.parametrize(
    "gates",
    [
        {"max_abs_error": 0.05},
        {"min_top1_agreement": 0.98},
        pytest.param({"max_kl": 1e-4}, marks=pytest.mark.heavy),
        pytest.param({"metric": "accuracy", "max_metric_drop": 0.02}, marks=pytest.mark.heavy),
    ],
)
def test_every_gate_steers_the_search(search, tmp_path, gates):
    batch = tower_batch(400)
    np.savez(tmp_path / "rows.npz", **batch, label=tower_logits(batch).argmax(1))
    log = search(validate=gates, data={"calibration": "rows.npz"})
    assert "fp32" not in chosen(log).values()
    assert set(chosen(log).values()) - {"int4", "int2"}
    assert "none of them used for calibration" in str(read_json(tmp_path / "out/validation.json"))


def test_names_fix_their_layers_and_tables(search, tmp_path):
    passes = {
        "quantize": {
            "weights": "auto",
            "skip": "head",
            "layers": {"sec*": "fp16"},
            "block_sizes": {"first": 16},
        },
        "quantize_tables": {"default": "auto", "tables": {"users": "fp16+int8"}},
    }
    assert list(chosen(search(SMALLEST | passes))) == ["first", "films"]
    logs = read_manifest(tmp_path / "out").passes
    stored = {each["name"]: each for log in logs for each in log["stored"]}
    assert [stored[name]["precision"] for name in ("head", "second", "users")] == [
        "fp32",
        "fp16",
        "fp16+int8",
    ]
    assert load_recipe(tmp_path / "out/recipe.yaml").recipe.passes.quantize.block_sizes == {"first": 16}


def test_without_data_or_a_timed_target_it_says_so(search):
    log = search(BOTH, data={}, targets={"tensorrt": {"gpus": []}})
    assert "searched on seeded synthetic inputs" in str(log["notes"])
    assert "tensorrt target was not timed" in str(log["notes"])
    assert {each["latency_ms"] for each in log["plans"]} == {None}


def test_validation_that_fails_gets_a_truer_plan_and_is_owned_up_to(search, tmp_path):
    quiet = tower_batch(200)
    quiet["user"] %= 25
    weights = tower_weights()
    weights["users"][:25] *= 0.2
    weights["users"][25:] *= 3
    np.savez(tmp_path / "quiet.npz", **quiet)
    data = {"calibration": "quiet.npz", "validation": "rows.npz"}
    log = search({**SMALLEST, "quantize": False}, weights, data, validate={"min_cosine": 0.999})
    assert "earlier plan" in log["notes"][-1]
    assert error_on_new_rows(tmp_path, weights) < 1.2 * np.sqrt(2 * 0.001)


def test_the_nearest_plan_is_shown_with_what_it_misses(search, tmp_path):
    with pytest.raises(
        GateError, match=r"(?s)no plan that meets.*nearest has .*int.*max_kl on 'logits' is"
    ) as raised:
        search(BOTH | {"auto": {"max_size": 8000}}, validate={"max_kl": 1e-8})
    assert raised.value.report.exists()
    assert not (tmp_path / "out").exists()
    nearest = tmp_path / "out.nearest.yaml"
    nearest.write_text(yaml.safe_dump(yaml.safe_load(nearest.read_text()) | {"validate": {"max_kl": 1}}))
    tensorsmith.compile(nearest, tmp_path / "out")
    assert size(tmp_path) <= 8000


@pytest.mark.heavy
def test_a_latency_that_no_plan_reaches(search):
    with pytest.raises(GateError, match=r"(?s)nearest has .*max_latency_ms: p99 is.*No faster plan"):
        search(BOTH, validate={"max_latency_ms": 1e-6})


def test_a_search_resumes_and_new_data_or_weights_start_it_anew(search, tmp_path, monkeypatch):
    probed, probe, weights = [], bench.Bench._probe, tower_weights(seed=7)

    def counted(self, units):
        probed.extend(each.name for each in units)
        if len(probed) == 4:
            raise KeyboardInterrupt
        return probe(self, units)

    monkeypatch.setattr(bench, "PROBES_AT_ONCE", 2)
    monkeypatch.setattr(bench.Bench, "_probe", counted)
    with pytest.raises(KeyboardInterrupt):
        search(weights=weights)
    first = search(weights=weights)
    assert probed == ["first", "second", "head", "users", "head", "users", "films"]
    assert search(weights=weights) == first
    assert len(probed) == 7
    np.savez(tmp_path / "rows.npz", **tower_batch(400, seed=2))
    search(weights=weights)
    assert len(probed) == 12
    search(weights=tower_weights(seed=8))
    assert len(probed) == 17


@pytest.mark.parametrize(
    ("passes", "message"),
    [
        ({"quantize": True, "auto": {}}, "no pass asks for one"),
        ({"quantize": "auto", "auto": {"goal": "truest"}}, "needs a size limit"),
        ({"quantize": "auto", "auto": {"goal": "small"}}, "Did you mean 'smallest'"),
        ({"quantize": "atuo"}, "or quantize: auto"),
        ({"quantize": {"weights": "auto", "activations": "fp8"}}, "auto may choose others"),
        ({"quantize": {"weights": "auto", "skip": "haed"}}, "The nearest is 'head'"),
        ({"quantize": {"weights": "auto", "layers": {"*": "int8"}, "block_size": 32}}, "nothing to choose"),
        ({"quantize": {"block_sizes": {"haed": 32}}}, "The nearest is 'head'"),
    ],
)
def test_refusals(search, passes, message):
    with pytest.raises(RecipeError, match=rf"recipe.yaml:\d+: .*{message}"):
        search(passes)


@pytest.mark.parametrize(
    ("output", "last", "passes", "message"),
    [
        ("int64[batch]", "ArgMax<axis = 1, keepdims = 0>", {"quantize": "auto"}, "only integer ones"),
        ("float[batch, 9]", "Relu", BOTH, "no embedding table"),
    ],
)
def test_models_that_leave_nothing_to_measure(tmp_path, output, last, passes, message):
    model = parse(
        f"net (float[batch, 40] x) => ({output} y) {{ a = MatMul(x, w) y = {last}(a) }}", w=normal(40, 9)
    )
    with pytest.raises(RecipeError, match=message):
        tensorsmith.compile(write_recipe(tmp_path, model, passes=passes), tmp_path / "out")
