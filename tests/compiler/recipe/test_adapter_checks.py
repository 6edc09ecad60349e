import pytest

from tensorsmith.compiler.adapters.files import find_adapters
from tensorsmith.compiler.recipe import load_recipe
from tensorsmith.errors import RecipeError

TWO = "lora: {a: ./a, b: ./a}\n  "


@pytest.fixture
def load(tmp_path):
    (tmp_path / "a").mkdir()
    for name in ("m.onnx", "router.py"):
        (tmp_path / name).touch()

    def load(text):
        (tmp_path / "recipe.yaml").write_text(f"model: {{onnx: m.onnx}}\nadapters:\n  {text}\n")
        return load_recipe(tmp_path / "recipe.yaml")

    return load


@pytest.mark.parametrize(
    ("text", "line", "message"),
    [
        (TWO + "mode: merge", 3, "exactly one adapter, and lora names 2"),
        ("mode: merge", 2, "names none"),
        ("mode: merge\n  lora: {a: a}\n  max_rank: 8", 5, "max_rank is for mode: switch"),
        ("mode: merge\n  lora: {a: a}\n  router: {torch: router.py:f}", 5, "router is for mode: switch"),
        ("router: {torch: router.py:f}", 3, "no adapters to choose"),
        (TWO + "router: {torch: router.py:f, fallback: c}", 4, "Name one of a, b"),
        (TWO + "router: {torch: router.py:f, top_k: 3}", 4, "top_k is 3"),
        (TWO + "router: {torch: router.py:f}\n  resident: 2", 5, "3 or more"),
        (TWO + "router: {torch: router.py}", 4, "as in router.py:build"),
        (TWO + "router: {torch: router.py:f, weights: w.pt}", 4, "does not exist"),
        (TWO + "router: {torch: router.py:f}\npasses: {page_kv: true}", 4, "is a decoder"),
        ("lora: {a: ./absent}", 3, "does not exist"),
        ("lora: {a: m.onnx}", 3, "not a folder"),
        ("lora: {' ': a}", 3, "empty"),
    ],
)
def test_a_fault_has_its_line(load, text, line, message):
    with pytest.raises(RecipeError, match=rf"recipe.yaml:{line}: .*{message}"):
        load(text)


def test_the_default_resident_grows_with_the_heads(load):
    heads = ", ".join(f"h{number}: a" for number in range(40))
    assert load(f"lora: {{{heads}}}\n  router: {{torch: router.py:f}}").recipe.adapters.resident == 48
    assert load(f"lora: {{{heads}}}").recipe.adapters.resident == 32


def test_the_resolved_recipe_has_no_absolute_path(load, tmp_path):
    text = f"lora: {{/a: {tmp_path}/a}}\n  router: {{torch: {tmp_path}/router.py:f, fallback: /a}}"
    found = load(text).resolved()["adapters"]
    assert (found["lora"], found["router"]["torch"], found["router"]["fallback"]) == (
        {"/a": "a"},
        "router.py:f",
        "/a",
    )


def test_a_folder_that_peft_did_not_write(load):
    with pytest.raises(RecipeError, match=r"adapter 'a'.*has no adapter_config.json"):
        find_adapters(load("lora: {a: a}"))
