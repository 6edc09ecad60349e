import copy
import json
from contextlib import closing

import numpy as np
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

import tensorsmith
from tensorsmith.artifact.manifest import read_manifest
from tensorsmith.errors import RecipeError
from tests.decoders import save_decoder, source_logits
from tests.lora import save_adapter, with_adapter
from tests.sources import floats, ids, open_folder

MERGE = {"mode": "merge", "lora": {"mine": "a"}}
BATCH = {"ids": ids(23, 7, 5), "x": floats(7, 10)}
TOKENS = [5, 7, 330, 0, 9, 7, 200]
WEIGHTS = "a/adapter_model.safetensors"


def merged_answer(net, batch=BATCH):
    net.recipe(adapters=MERGE)
    with closing(open_folder(net.folder)) as source:
        return source.run(batch)["output"]


def assert_merges(net, batch=BATCH, **kind):
    expected = net.answer(with_adapter(net.model, save_adapter(net.model, net.folder / "a", **kind)), batch)
    assert np.abs(expected - net.answer(net.model, batch)).max() > 0.01
    np.testing.assert_allclose(merged_answer(net, batch), expected, atol=2e-5)


def open_merged(folder):
    (folder / "recipe.yaml").write_text(json.dumps({"model": {"hf": "model"}, "adapters": MERGE}))
    return closing(open_folder(folder))


def assert_decodes_as(folder, expected, tokens=TOKENS):
    with open_merged(folder) as source:
        found = source.run({"input_ids": np.array([tokens])})["logits"][0]
        np.testing.assert_allclose(found, source_logits(expected, tokens), atol=2e-4)
        return source._open().model


@pytest.mark.parametrize(
    "kind",
    [
        {"use_rslora": True},
        {"rank_pattern": {"first": 2}, "alpha_pattern": {"head": 19}},
        {"use_dora": True, "target_modules": ["table", "first", "head"]},
        {"modules_to_save": ["norm", "head"], "target_modules": ["first"]},
        {"target_modules": ["table"]},
        {"lora_bias": True},
        {"bias": "all", "target_modules": ["first"]},
        {"bias": "lora_only"},
        {"trainable_token_indices": {"table": [3, 22]}},
        {"target_modules": [], "target_parameters": ["second.weight"]},
        {"init_lora_weights": "pissa", "r": 2},
        {"init_lora_weights": "olora", "r": 2},
    ],
    ids=str,
)
def test_each_variant_equals_unmerged_peft(net, kind):
    assert_merges(net, **kind)


@pytest.mark.parametrize("dora", [False, True])
def test_convolutions(make_project, tmp_path, dora):
    init = "self.a = nn.Conv2d(3, 5, (3, 2), stride=2)\nself.b = nn.Conv1d(5, 7, 3)"
    net = make_project(
        tmp_path, {"x": ("float32", "batch", 3, 9, 8)}, init, "return self.b(self.a(x).relu().flatten(2))"
    )
    assert_merges(net, {"x": floats(2, 3, 9, 8)}, target_modules=["a", "b"], use_dora=dora)


def test_a_layer_under_two_paths_changes_under_the_adapted_one_only(make_project, tmp_path):
    init, forward = "self.a = self.b = nn.Linear(10, 10)", "return self.b(self.a(x).tanh())"
    net = make_project(tmp_path, {"x": ("float32", "batch", 10)}, init, forward)
    assert_merges(net, {"x": floats(3, 10)}, target_modules=["a"])


def test_an_update_that_peft_never_applied_is_refused(make_project, tmp_path):
    net = make_project(
        tmp_path, {"x": ("float32", "batch", 10)}, "self.a = nn.Linear(10, 3)", "return x @ self.a.weight.T"
    )
    save_adapter(net.model, tmp_path / "a")
    with pytest.raises(RecipeError, match="from what PEFT gives unmerged"):
        merged_answer(net)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (
            lambda tensors, key: tensors | {"base_model.model.third.lora_A.weight": torch.ones(2)},
            "match nothing.*third",
        ),
        (
            lambda tensors, key: {k: v for k, v in tensors.items() if k != key},
            "missing from the file.*first.lora_A",
        ),
        (
            lambda tensors, key: {k: v for k, v in tensors.items() if "norm.bias" not in k},
            "lacks the key.*norm.bias",
        ),
        (
            lambda tensors, key: tensors | {key: torch.ones(4, 11)},
            r"first.lora_A.weight.*\[4, 11\].*\[4, 10\]",
        ),
        (lambda tensors, key: tensors | {key: tensors[key] * np.nan}, "NaN.*first.lora_A"),
    ],
    ids=["stray", "missing", "missing saved module", "shape", "NaN"],
)
def test_a_bad_key_is_named(net, change, message):
    save_adapter(net.model, net.folder / "a", modules_to_save=["norm"])
    save_file(
        change(load_file(net.folder / WEIGHTS), "base_model.model.first.lora_A.weight"), net.folder / WEIGHTS
    )
    with pytest.raises(RecipeError, match=f"adapter 'mine'.*{message}"):
        merged_answer(net)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"alora_invocation_tokens": [3]}, "aLoRA"),
        ({"peft_type": "IA3"}, "only LORA"),
        ({"target_modules": ["x"]}, "not found"),
    ],
)
def test_a_config_that_cannot_merge_is_refused(net, settings, message):
    path = save_adapter(net.model, net.folder / "a") / "adapter_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | settings))
    with pytest.raises(RecipeError, match=message):
        merged_answer(net)


def test_a_compile_merges_before_it_quantizes_and_follows_the_adapters_files(net):
    manifests = []
    for seed in (0, 1):
        folder = save_adapter(
            net.model, net.folder / "a", seed, use_dora=True, target_modules=["first", "head", "typo"]
        )
        expected = net.answer(with_adapter(net.model, folder), BATCH)
        torch.save(load_file(net.folder / WEIGHTS), folder / "adapter_model.bin")
        (net.folder / WEIGHTS).unlink()
        recipe = net.recipe(adapters=MERGE, passes={"quantize": {"weights": "fp16", "skip": "first"}})
        with tensorsmith.load(tensorsmith.compile(recipe, net.folder / "artifact")) as engine:
            np.testing.assert_allclose(engine.run(BATCH)["output"], expected, atol=5e-3)
        manifests.append(read_manifest(net.folder / "artifact"))
    assert manifests[0].id != manifests[1].id
    assert manifests[0].adapters is None
    assert any("typo" in note for note in manifests[0].notes)


@pytest.mark.parametrize(
    ("kind", "tied"),
    [
        ({"target_modules": ["q_proj"]}, True),
        ({"target_modules": ["lm_head"]}, False),
        ({"target_modules": ["embed_tokens"]}, False),
        ({"target_modules": ["embed_tokens", "lm_head"]}, False),
        ({"target_modules": ["embed_tokens"], "ensure_weight_tying": True}, None),
        ({"target_modules": ["q_proj"], "modules_to_save": ["lm_head"]}, False),
        (
            {"target_modules": ["q_proj"], "modules_to_save": ["embed_tokens"], "ensure_weight_tying": True},
            True,
        ),
        ({"target_modules": ["q_proj"], "trainable_token_indices": [7, 200]}, True),
        ({"target_modules": ["q_proj"], "layer_replication": [[0, 2], [1, 2]]}, True),
    ],
    ids=str,
)
def test_tied_tables_are_untied_only_where_the_adapter_parts_them(tmp_path, kind, tied):
    model = save_decoder(tmp_path / "model", tokenizer=False, tie_word_embeddings=True)
    merged = assert_decodes_as(tmp_path, with_adapter(model, save_adapter(model, tmp_path / "a", **kind)))
    assert tied in (None, merged.lm_head.weight.data_ptr() == merged.model.embed_tokens.weight.data_ptr())


@pytest.mark.parametrize(
    ("family", "kind"),
    [
        ("gpt2", {"target_modules": ["c_attn", "c_fc"], "fan_in_fan_out": True}),
        (
            "mixtral",
            {
                "target_modules": ["q_proj"],
                "target_parameters": ["experts.gate_up_proj", "experts.down_proj"],
            },
        ),
    ],
)
def test_transposed_layers_and_experts(tmp_path, family, kind):
    model = save_decoder(tmp_path / "model", family, tokenizer=False)
    assert_decodes_as(tmp_path, with_adapter(model, save_adapter(model, tmp_path / "a", **kind)))


@pytest.mark.parametrize("tied", [True, False])
def test_added_tokens(tmp_path, tied):
    model = save_decoder(tmp_path / "model", tokenizer=False, tie_word_embeddings=tied)
    model.resize_token_embeddings(340, mean_resizing=False)
    trained = with_adapter(
        model, save_adapter(model, tmp_path / "a", target_modules=["embed_tokens", "lm_head"])
    )
    trained.save_pretrained(tmp_path / "a", save_embedding_layers=True)
    assert_decodes_as(tmp_path, trained, [*TOKENS, 339])


def test_a_compiled_decoder_has_its_head_adapted_and_its_table_not(tmp_path):
    model = save_decoder(
        tmp_path / "model", tie_word_embeddings=True, num_hidden_layers=1, max_position_embeddings=24
    )
    folder = save_adapter(
        model, tmp_path / "a", target_modules=["lm_head", "v_proj"], modules_to_save=["norm"]
    )
    keys = {"model": {"hf": "model"}, "adapters": MERGE, "axes": {"sequence": {"opt": 9, "max": 20}}}
    (tmp_path / "recipe.yaml").write_text(json.dumps(keys))
    with tensorsmith.load(tensorsmith.compile(tmp_path / "recipe.yaml", tmp_path / "artifact")) as engine:
        np.testing.assert_allclose(
            engine.logits(TOKENS), source_logits(with_adapter(model, folder), TOKENS), atol=2e-4
        )


def test_an_adapter_brings_the_head_that_the_checkpoint_lacks(tmp_path):
    config = transformers.DistilBertConfig(vocab_size=41, dim=24, hidden_dim=35, n_layers=1, n_heads=3)
    transformers.DistilBertForMaskedLM(copy.deepcopy(config)).save_pretrained(tmp_path / "model")
    model = transformers.AutoModelForSequenceClassification.from_pretrained(tmp_path / "model", num_labels=5)
    folder = save_adapter(model, tmp_path / "a", target_modules=["q_lin", "v_lin"], task_type="SEQ_CLS")
    batch = {"input_ids": ids(41, 3, 7), "attention_mask": np.ones((3, 7), np.int64)}
    with open_merged(tmp_path) as source:
        expected = with_adapter(model, folder)(torch.from_numpy(batch["input_ids"])).logits.detach()
        np.testing.assert_allclose(source.run(batch)["logits"], expected, atol=1e-5)
