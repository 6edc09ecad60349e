"""Recipes with the passes that do less work, from the recipe's keys to the engine and the server's batches."""

import runpy

import numpy as np
import onnx
import pytest
import torch

import tensorsmith
from tensorsmith.artifact.manifest import read_manifest
from tensorsmith.compiler import stages
from tensorsmith.errors import GateError, InputError, RecipeError
from tensorsmith.passes.less_work.tokens import attention
from tensorsmith.serving.joining import Joiner
from tests.lora import save_adapter, with_adapter
from tests.onnx_files import normal, parse
from tests.sources import ids, write_model
from tests.towers import tower_batch, tower_logits, write_recipe, write_tower

ENCODER = """
encoder (int64[batch, seq] tokens, int64[batch, seq] mask) => (float[batch, 3] logits) {
    x = Gather(words, tokens)
    real = Cast<to = 9>(mask)
    axes = Constant<value = int64[2] {1, 2}>()
    keys = Unsqueeze(real, axes)
    length = Shape<start = 1>(tokens)
    square = Concat<axis = 0>(length, length)
    full = Expand(keys, square)
    q = MatMul(x, wq)
    k = MatMul(x, wk)
    v = MatMul(x, wv)
    seen = Attention<q_num_heads = 2, kv_num_heads = 2>(q, k, v, full)
    h = MatMul(seen, wo)
    zero = Constant<value = int64 {0}>()
    first = Gather<axis = 1>(h, zero)
    logits = MatMul(first, head)
}
"""
SHAPES = {"words": (23, 34), "wq": (34, 38), "wk": (34, 38), "wv": (34, 38), "wo": (38, 34), "head": (34, 3)}
WEIGHTS = {
    name: np.random.default_rng(seed).normal(0, 0.3, shape).astype(np.float32)
    for seed, (name, shape) in enumerate(SHAPES.items())
}
MASK = np.array([[1, 1, 1, 0, 0], [0, 0, 1, 1, 1], [1, 0, 1, 0, 1], [0, 0, 0, 0, 0], [1, 1, 1, 1, 1]])
PADDED = {"tokens": ids(23, 5, 5), "mask": MASK}
AXES = {"batch": {"opt": 4, "max": 8}, "seq": {"opt": 6, "max": 9}}
BOTH = {"skip_padding": True, "skip_unread": True}


def encoder_logits(batch):
    w = {name: torch.tensor(array) for name, array in WEIGHTS.items()}
    x, mask = w["words"][batch["tokens"]], torch.tensor(batch["mask"] > 0)[:, None, None]
    heads = ((x @ w[name]).unflatten(2, (2, -1)).transpose(1, 2) for name in ("wq", "wk", "wv"))
    seen = torch.nn.functional.scaled_dot_product_attention(*heads, mask).transpose(1, 2).flatten(2)
    return (seen[:, 0] @ w["wo"] @ w["head"]).numpy()


def compile_encoder(folder, **sections):
    recipe = write_recipe(folder, parse(ENCODER, **WEIGHTS), axes=AXES, **sections)
    return tensorsmith.compile(recipe, folder / "artifact")


def logs(artifact):
    return {log["name"]: log for log in read_manifest(artifact).passes}


def op_types(artifact, target):
    return {
        node.op_type
        for node in onnx.load(artifact / target / "model.onnx", load_external_data=False).graph.node
    }


def test_by_default_only_the_cpu_packs(tmp_path, monkeypatch):
    monkeypatch.setattr(stages, "FEWEST_WEIGHTS", 100)
    artifact = compile_encoder(tmp_path, targets=["cpu", "onnx", "cuda"])
    assert ["NonZero" in op_types(artifact, target) for target in ("cpu", "onnx", "cuda")] == [
        True,
        False,
        False,
    ]
    for name in BOTH:
        assert logs(artifact)[name]["applied"]
        assert [each["where"] for each in logs(artifact)[name]["declined"]] == [
            "the target onnx",
            "the target cuda",
        ]
    with tensorsmith.load(artifact) as engine:
        np.testing.assert_allclose(engine.run(PADDED)["logits"], encoder_logits(PADDED), atol=1e-5)
        assert engine.run({name: array[:0] for name, array in PADDED.items()})["logits"].shape == (0, 3)
        with pytest.raises(InputError, match=r"tokens\[0, 3\] is 23"):
            engine.run(PADDED | {"tokens": np.where(MASK, 1, 23)})


def test_named_passes_reach_onnx_and_follow_calibration(tmp_path):
    np.savez(tmp_path / "data.npz", tokens=ids(23, 40, 9), mask=ids(2, 40, 9))
    quantize = {"weights": "int8", "method": "gptq"}
    artifact = compile_encoder(
        tmp_path,
        passes=BOTH | {"quantize": quantize},
        targets=["cpu", "onnx"],
        data={"calibration": "data.npz"},
    )
    for target in ("cpu", "onnx"):
        assert "NonZero" in op_types(artifact, target)
        with tensorsmith.load(artifact, target) as engine:
            np.testing.assert_allclose(engine.run(PADDED)["logits"], encoder_logits(PADDED), atol=0.08)


@pytest.mark.parametrize("more", [{}, {"quantize": True}])
def test_a_fault_in_them_fails_the_compile_and_is_blamed_on_them(tmp_path, monkeypatch, more):
    monkeypatch.setattr(attention, "any_along", lambda build, *_: build.constant([[False]], bool))
    with pytest.raises(GateError, match="A pass that leaves work out did the harm"):
        compile_encoder(tmp_path, passes=BOTH | more)


@pytest.fixture(scope="module")
def shared(tmp_path_factory):
    folder = tmp_path_factory.mktemp("shared")
    passes = {"share_inputs": ["user", "history"], "place_tables": {"memory": "8MiB"}}
    return tensorsmith.compile(
        write_tower(folder, passes=passes, targets=["cpu", "onnx"]), folder / "artifact"
    )


def for_one_user(rows, seed):
    return tower_batch(rows, seed=seed) | {
        name: np.repeat(tower_batch(1, seed=seed)[name], rows, 0) for name in ("user", "history")
    }


@pytest.mark.parametrize("target", ["cpu", "onnx"])
def test_joined_requests_of_different_users_keep_their_answers(shared, target):
    batches = [for_one_user(5, 1), for_one_user(3, 2), tower_batch(4), for_one_user(1, 1)]
    joiner = Joiner(read_manifest(shared).signature)
    requests = list(map(joiner.admit, batches))
    assert len(joiner.take(requests)) == len(batches)
    with tensorsmith.load(shared, target) as engine:
        for batch, answer in zip(batches, joiner.run(engine.run, requests), strict=True):
            np.testing.assert_allclose(answer["logits"], tower_logits(batch), atol=1e-5)
        assert engine.run(tower_batch(0))["logits"].shape == (0, 3)
        with pytest.raises(InputError, match=r"user\[3\] is 50"):
            engine.run(batches[0] | {"user": np.array([1, 1, 1, 50, 50])})


def test_small_quantized_layers_take_shared_results_inside_their_program(tmp_path):
    recipe = write_tower(
        tmp_path, passes={"share_inputs": "history", "quantize": True, "quantize_tables": True}
    )
    artifact = tensorsmith.compile(recipe, tmp_path / "artifact")
    assert op_types(artifact, "cpu") == {"DistinctRows", "EmbeddingBag", "Program"}
    with tensorsmith.load(artifact) as engine:
        for batch in (for_one_user(9, 3), tower_batch(9)):
            np.testing.assert_allclose(engine.run(batch)["logits"], tower_logits(batch), atol=0.05)


@pytest.mark.parametrize(
    ("sections", "words"),
    [
        ({"passes": {"share_inputs": ["usr"]}}, "no input 'usr'. Did you mean 'user'"),
        (
            {"passes": {"share_inputs": ["dense"]}},
            "share_inputs changes nothing.*dense: no table or layer reads it",
        ),
        ({"passes": {"skip_padding": True}}, "skip_padding changes nothing"),
        ({"passes": {"skip_unread": True}}, "skip_unread changes nothing"),
        ({"passes": {"share_inputs": ["user"]}, "targets": ["cuda"]}, "changes nothing: a GPU engine"),
    ],
)
def test_a_pass_that_cannot_apply_is_refused_at_its_line(tmp_path, sections, words):
    with pytest.raises(RecipeError, match=rf"recipe.yaml:\d+.*{words}"):
        tensorsmith.compile(write_tower(tmp_path, **sections), tmp_path / "artifact")


def test_rows_that_depend_on_each_other_are_not_shared(tmp_path):
    text = "g (float[batch, 4] x) => (float[batch, 3] y) { h = MatMul(x, w) \n y = Softmax<axis = 0>(h) }"
    recipe = write_recipe(tmp_path, parse(text, w=normal(4, 3)), passes={"share_inputs": ["x"]})
    with pytest.raises(RecipeError, match="depends on the other rows"):
        tensorsmith.compile(recipe, tmp_path / "artifact")


SIZES = "vocab_size=23, hidden_size=24, num_hidden_layers=2, num_attention_heads=3, intermediate_size=40"
FAMILIES = {
    "Bert": "",
    "Roberta": "",
    "Albert": "embedding_size=10",
    "MPNet": "",
    "ModernBert": "local_attention=4, pad_token_id=0, bos_token_id=1, eos_token_id=2, cls_token_id=1, sep_token_id=2",
}


@pytest.mark.heavy
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("family", FAMILIES)
def test_a_family_equals_peft_with_an_adapter_for_each_row(tmp_path, family):
    config = f"T.{family}Config({SIZES}, initializer_range=0.2, {FAMILIES[family]})"
    inputs = dict.fromkeys(PADDED, ("int64", "batch", "seq"))
    code = f"torch.manual_seed(0)\nself.m = T.{family}ForSequenceClassification({config})"
    keys = {"passes": BOTH, "axes": AXES, "adapters": {"lora": {"a": "a"}}}
    write_model(
        tmp_path, inputs, code, "return self.m(tokens, mask).logits", top="import transformers as T", **keys
    )
    base = runpy.run_path(str(tmp_path / "model.py"))["build"]().eval()
    models = {None: base, "a": with_adapter(base, save_adapter(base, tmp_path / "a"))}
    names = ["a", None, None, "a", "a"]
    with torch.no_grad():
        answers = {name: each(*map(torch.tensor, PADDED.values())).numpy() for name, each in models.items()}
    artifact = tensorsmith.compile(tmp_path / "recipe.yaml", tmp_path / "artifact")
    assert not logs(artifact)["skip_padding"]["declined"]
    with tensorsmith.load(artifact) as engine:
        expected = [answers[name][row] for row, name in enumerate(names)]
        np.testing.assert_allclose(engine.run(PADDED, names)["output"], expected, atol=1e-4)
