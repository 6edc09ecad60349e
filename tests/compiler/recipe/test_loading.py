import json
import random
import re
import unicodedata
from importlib import resources

import jsonschema
import pytest
import yaml

from tensorsmith.compiler.recipe import json_schema, load_recipe
from tensorsmith.errors import RecipeError

ONNX = "model: {onnx: m.onnx}\n"
TORCH = "model: {torch: m.py:build}\n"
FULL = """\
name: café
model:
  torch: m.py:build
inputs:
  ids: {dtype: int64, shape: [batch, 7]}
axes:
  batch: {min: 1, opt: 3, max: 1000}
data:
  validation: d.npz
passes:
  quantize:
    weights: int4
    block_size: 64
    skip: ["*.head"]
targets:
  onnx:
  cpu: {}
validate:
  max_abs_error: 0.001
  keep_sample: false
"""


@pytest.fixture
def load(tmp_path):
    for name in ("m.onnx", "m.py", "d.npz"):
        (tmp_path / name).touch()

    def load(text, name="recipe.yaml"):
        (tmp_path / name).write_bytes(text if isinstance(text, bytes) else text.encode())
        return load_recipe(tmp_path / name)

    return load


@pytest.mark.parametrize(
    "saved",
    [
        FULL,
        *(FULL.encode(code) for code in ("utf-8-sig", "utf-16", "utf-16-be", "utf-32", "cp1252")),
        *(FULL.replace("\n", end) for end in ("\r\n", "\r", " \t\n")),
        *(FULL.replace("  ", indent) for indent in ("\t", "\xa0\xa0")),
        FULL.replace(": ", ":\t"),
        FULL.replace("0.001", "1e-3").replace("1000", "1e3").replace("false", "No"),
        FULL.replace("int4", "INT4").replace("int64", "torch.long").replace("onnx", "ONNX"),
        FULL.replace('["*.head"]', "'*.head'").replace("\n  onnx:\n  cpu: {}", " [onnx, cpu]"),
        f"---\n{FULL}---\n",
        unicodedata.normalize("NFD", FULL),
    ],
    ids=lambda _: "",
)
def test_every_way_of_saving_gives_the_same_recipe(load, saved):
    recipe = load(saved).recipe
    assert recipe.name == "café"
    assert recipe.inputs["ids"].model_dump() == {"dtype": "int64", "shape": ["batch", 7]}
    assert recipe.axes["batch"].max == 1000
    quantize = recipe.passes.quantize
    assert (quantize.weights, quantize.block_size, quantize.skip) == ("int4", 64, ["*.head"])
    assert list(recipe.targets) == ["onnx", "cpu"]
    assert (recipe.gates.max_abs_error, recipe.gates.keep_sample) == (0.001, False)


@pytest.mark.parametrize("word", ["2024", "no", "on", "0", "1.10", "010", "2024-01-02"])
def test_names_keep_their_spelling(load, word):
    recipe = load(f"{ONNX}name: {word}\npasses: {{quantize_tables: {{tables: {{{word}: half}}}}}}").recipe
    assert recipe.name == word
    tables = recipe.passes.quantize_tables
    assert (tables.default, tables.tables) == ("fp32", {word: "fp16"})


def test_defaults_and_switches(load):
    recipe = load(ONNX + "passes: {quantize: true, quantize_tables: false}", "my#model.yml").recipe
    assert (recipe.name, list(recipe.targets)) == ("my-model", ["cpu"])
    assert (recipe.passes.quantize.weights, recipe.passes.quantize_tables) == ("int8", None)
    assert recipe.passes.fuse and "fuse" not in recipe.passes.model_fields_set
    passes = load(ONNX + "passes:\n  fuse: true\n  quantize_tables:\n").recipe.passes
    assert "fuse" in passes.model_fields_set and passes.quantize_tables.default == "int8"


def test_anchors_and_merge_keys(load):
    inputs = load(
        TORCH + "inputs:\n a: &a {dtype: int, shape: [n]}\n b: {<<: *a, dtype: float}"
    ).recipe.inputs
    assert (inputs["a"].dtype, inputs["b"].dtype, inputs["b"].shape) == ("int32", "float32", ["n"])


def test_paths_resolve_and_are_recorded_without_this_machine(load, tmp_path, tmp_path_factory, monkeypatch):
    home = tmp_path_factory.mktemp("home")
    (home / "mes données").mkdir()
    (data := home / "mes données" / "v.npz").touch()
    monkeypatch.setenv("HOME", str(home))
    file = load(f"model: {{onnx: {tmp_path}/m.onnx}}\ndata: {{validation: ~/mes données\\v.npz}}")
    assert file.resolve(file.recipe.data.validation) == data
    assert file.resolved()["model"]["onnx"] == "m.onnx"
    assert file.resolved()["data"]["validation"] == ".../mes données/v.npz"


def test_resolved_recipe_loads_as_itself(load):
    file = load(FULL)
    assert load(json.dumps(file.resolved())).recipe.model_dump() == file.recipe.model_dump()


def test_locate_uses_the_nearest_written_entry(load):
    file = load(FULL)
    located = file.locate(RecipeError("bad", key=("passes", "quantize", "layers", "x")))
    assert str(file.locate(located)) == f"{file.path}:11: bad"


BOMB = "a0: &a0 [x, x]\n" + "".join(f"a{i}: &a{i} [{f'*a{i - 1},' * 9}]\n" for i in range(1, 12))
MERGE_BOMB = (
    "z: {<<: [&a0 {}, " + "".join(f"&a{i} {{<<: [{f'*a{i - 1},' * 9}]}}," for i in range(1, 12)) + "]}"
)
REFUSED = [
    ("pases: {}", 2, "unknown key 'pases'. Did you mean 'passes'"),
    ("passes:\n  quantize:\n    wieghts: int8", 4, "Did you mean 'weights'"),
    ("quantize: {}", 2, "belongs under passes"),
    ("gates: {}", 2, "unknown key 'gates'"),
    ("passes: {quantize: {weights: int7}}", 2, "Valid values: fp16, int8, int4"),
    ("passes: [fuse]", 2, "not a mapping"),
    ("name: a\nname: b", 3, "repeated .first on line 2"),
    ("name: ../x", 2, "cannot name a folder"),
    ("passes:\n  fuse: true\n\tquantize: true", 4, "tab"),
    ("passes:\n  quantize: {skip: [*.head]}", 3, "in quotes"),
    ("name: !!python/object/apply:os.getcwd []", 2, "plain data"),
    ("name: [a\nfoo: 1", 2, "not valid YAML"),
    ("name: a\x07", 2, "control character"),
    ("---\nname: b", 3, "second YAML document"),
    ("validate: {min_cosine: .nan}", 2, "not a finite number"),
    ("validate: {min_cosine: 99}", 2, "at most 1"),
    ("validate: {max_kl: -1}", 2, "at least 0"),
    ("validate:\n  max_kl:", 3, "empty"),
    ("validate: {max_metric_drop: 0.1}", 2, "needs a metric"),
    ("validate: {metric: auc}", 2, "needs validation data"),
    ("axes: {batch: {min: 9, max: 2}}", 2, "min <= opt <= max"),
    ("inputs: {x: {dtype: int64, shape: [n]}}", 2, "torch models only"),
    ("passes: {quantize: {weights: fp16, activations: int8}}", 2, "needs integer weights"),
    ("passes: {quantize: {weights: fp8, activations: int8}}", 2, "needs integer weights"),
    ("passes: {quantize: {activations: E4M3}}", 2, "needs fp8 weights"),
    ("passes: {quantize: {weights: fp8}}\ntargets: {tensorrt: {gpus: [SM_80]}}", 2, "sm80.*nearest.*int8"),
    ("passes: {quantize: {layers: {a: int4}}}\ntargets: {tensorrt: {gpus: sm75}}", 2, "sm75.*nearest.*int8"),
    ("passes: {quantize: {activations: int8}}\ntargets: [cuda]", 2, "needs calibration data.*to auto"),
    ("passes: {quantize: {weights: int4, activations: int8}}\ntargets: [cuda]", 2, "int4.*nearest.*auto"),
    ("passes: {quantize: {activations: int8, block_size: 32}}\ntargets: [cuda]", 2, "Remove block_size"),
    ("passes: {quantize: {method: smooth}}", 2, "needs calibration data"),
    ("passes: {quantize: {method: GPTQ}}", 2, "gptq needs calibration data"),
    ("passes: {page_kv: {memory: 1GiB, blocks: 9}}", 2, "both memory and blocks"),
    ("passes: {page_kv: {memory: '1,5 GB'}}", 2, "not a size"),
    ("passes: {page_kv: {memory: 0}}", 2, "memory.* 1"),
    ("passes: {page_kv: {dtype: int4}}", 2, "fp32, fp16, int8, fp8"),
    ("validate: {metric: auc, max_metric_drop: 2}", 2, "auc is at most 1"),
    ("data: {validation: e.npz}", 2, "does not exist.*Did you mean 'd.npz'"),
    ("targets:\n- cpu\n- CUDA: {gpus: sm80}", 4, "gpus is for the tensorrt target only"),
    ("passes: {split: {tensor: 2, expert: 3}}", 2, "tensor: 2 and expert: 3.*Make them equal"),
    ("passes: {split: {tensor: 1}}", 2, "one rank, which changes nothing"),
    ("passes: {split: {tensor: 64, pipeline: 64}}", 2, "4,096 ranks. The limit"),
    ("passes: {place_tables: {}}", 2, "needs access_log, memory or both"),
    ("passes: {place_tables: true}", 2, "needs access_log, memory or both"),
    ("passes: {place_tables: {access_log: absent}}", 2, "'absent', which does not exist"),
    ("passes: {place_tables: {memory: 1GiB}}\ntargets: [onnx]", 2, "onnx target cannot bound memory"),
    ("passes: {quantize_tables: {tables: {a: by_use}}}", 2, "by_use needs to know.*access_log"),
    ("passes: {quantize_tables: {default: BY_USE}, place_tables: {memory: 1G}}", 2, "by_use needs to know"),
    ("targets: [cpus]", 2, "Did you mean 'cpu'"),
    ("targets: []", 2, "no target"),
    *(
        (text, 2, "not supported in this version")
        for text in (
            "targets: {onnx: {compute: fp16}}",
            "targets: {cpu: {compute: fp16}}",
        )
    ),
    ("a: " + "[" * 100_000, 2, "limit of 32"),
    ("a: &a [*a]", 2, "limit of 32"),
    (BOMB, r"\d+", "limit of 100,000"),
    (MERGE_BOMB, 2, "limit of 100,000"),
]


@pytest.mark.parametrize(("text", "line", "message"), REFUSED, ids=[case[0][:40] for case in REFUSED])
def test_errors_name_line_and_cause(load, text, line, message):
    with pytest.raises(RecipeError, match=f"recipe.yaml:{line}: .*{message}"):
        load(ONNX + text)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("# nothing\n", "empty"),
        ("- a", "not a mapping"),
        ("name: a", "model is missing"),
        ("model:", "exactly one"),
        ("model: {onnx: m.onnx, hf: a/b}", "exactly one"),
        ("model: {hf: ./absent}", "does not exist"),
        (TORCH, "needs inputs"),
        ("model: {torch: m.py}", "a file and a function"),
        (FULL.replace("  batch:", "  bacth:"), "Did you mean 'batch'"),
        pytest.param("#" * 2_000_000, "limit of 1 MiB", id="huge"),
    ],
)
def test_whole_recipe_errors(load, text, message):
    with pytest.raises(RecipeError, match=message):
        load(text)


@pytest.mark.parametrize(
    ("written", "size"),
    [
        ("2 GB", 2 * 10**9),
        ("1.5GiB", 3 << 29),
        ("256mib", 256 << 20),
        ("4G", 4 << 30),
        ("1e6", 10**6),
        (4096, 4096),
    ],
)
def test_sizes_in_any_unit(load, written, size):
    assert load(ONNX + f"passes: {{page_kv: {{memory: {written}}}}}").recipe.passes.page_kv.memory == size


def test_all_errors_come_at_once(load):
    with pytest.raises(RecipeError, match=r":2: .*\n.*:3: .*\n.*:4: "):
        load(ONNX + "nmae: a\ntargets: {cpu: {compute: fp16}}\nvalidate: {max_kl: x}")


def test_a_folder_or_missing_path_is_no_recipe(tmp_path):
    with pytest.raises(RecipeError, match="is a folder"):
        load_recipe(tmp_path)
    with pytest.raises(RecipeError, match="does not exist"):
        load_recipe(str(tmp_path / "absent.yaml"))


def test_the_shipped_schema_is_current():
    shipped = resources.files("tensorsmith.compiler.recipe") / "recipe.schema.json"
    assert json.loads(shipped.read_text()) == json_schema(), "save json_schema() as recipe.schema.json"


def test_the_schema_tells_good_recipes_from_bad():
    jsonschema.Draft202012Validator.check_schema(json_schema())
    validator = jsonschema.Draft202012Validator(json_schema())
    for good in (FULL, ONNX, ONNX + "targets: [cpu]\npasses: {quantize: true, quantize_tables: {}}"):
        validator.validate(yaml.safe_load(good))
    faults = (
        "pases: {}",
        "targets: [tpu]",
        "validate: {min_cosine: 2}",
        "passes: {quantize: {weights: int7}}",
    )
    for bad in (TORCH, "model: {}", "model: {hf: a, onnx: b}", *(ONNX + fault for fault in faults)):
        assert not validator.is_valid(yaml.safe_load(bad)), bad


def test_any_damage_gives_a_recipe_or_an_error_with_a_line(load):
    pieces = [
        "",
        "[]",
        "{}",
        "[[a]]",
        "[~]",
        "{a: ~}",
        "~",
        "*",
        "&a",
        "!",
        "-1",
        "1e999",
        "<<",
        "?",
        "=",
        "\n- ",
    ]
    chance = random.Random(0)
    for _ in range(600):
        parts = re.split(r"(\[.*?\]|\{.*\}|[\w.]+|(?<=:)(?:\n  .*)+)", FULL)
        parts[chance.randrange(1, len(parts), 2)] = " " * chance.randrange(2) + chance.choice(pieces)
        try:
            assert load("".join(parts)).recipe.targets
        except RecipeError as error:
            assert re.search(r"recipe.yaml:\d+: ", str(error))
