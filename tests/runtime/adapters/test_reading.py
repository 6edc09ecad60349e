import copy
import dataclasses
import json
import os
import shutil

import numpy as np
import pytest
import safetensors.torch
import torch
from torch import nn

from tensorsmith import AdapterError
from tensorsmith.adapters import AdapterRecord, Site, padded
from tensorsmith.runtime.adapters import Packed, fingerprints, read_adapter
from tests.decoders import save_decoder
from tests.lora import save_adapter, with_adapter

CONFIG, WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
Q = "base_model.model.model.layers.1.self_attn.q_proj"
A, B = f"{Q}.lora_A.weight", f"{Q}.lora_B.weight"


def record_of(model, **changes):
    sites = [
        Site(name, *(layer.weight.shape[::-1] if isinstance(layer, nn.Linear) else layer.weight.shape))
        for name, layer in model.named_modules()
        if type(layer).__name__ in ("Linear", "Conv1D")
    ]
    return AdapterRecord(**{"sites": sites, "max_rank": 9, "resident": 2, "format": "fp32"} | changes)


def updates(packed, record):
    found = {}
    for site, (start, rank) in zip(record.sites, packed.index, strict=True):
        if rank:
            down, up = np.split(
                packed.data[start:][: site.size(rank)].astype("d"), [rank * padded(site.inputs)]
            )
            down, up = down.reshape(rank, -1), up.reshape(rank, -1)
            assert not down[:, site.inputs :].any() and not up[:, site.outputs :].any()
            found[site.module] = down[:, : site.inputs].T @ up[:, : site.outputs]
    return found


def assert_as_peft(model, folder, tolerance=1e-5, originals=None, **changes):
    """Compares with what PEFT's layers add to the rows of an identity matrix."""
    record = record_of(model, **changes)
    packed = read_adapter(folder, record, originals)
    found, expected = updates(packed, record), {}
    for name, layer in with_adapter(model, folder).double().base_model.model.named_modules():
        if hasattr(layer, "lora_A"):
            rows = torch.eye(layer.in_features, dtype=torch.float64)
            expected[name] = (layer(rows) - layer.base_layer(rows)).detach().numpy()
    assert found.keys() == expected.keys()
    for name, update in expected.items():
        np.testing.assert_allclose(found[name], update, atol=tolerance * np.abs(update).max(), err_msg=name)
    assert not packed.notes


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return save_decoder(tmp_path_factory.mktemp("model"), tokenizer=False, attention_bias=True)


@pytest.fixture(scope="module")
def saved(model, tmp_path_factory):
    return save_adapter(model, tmp_path_factory.mktemp("adapter"), target_modules=["q_proj", "down_proj"])


@pytest.fixture
def folder(saved, tmp_path):
    return shutil.copytree(saved, tmp_path / "adapter")


def edit_config(folder, **changes):
    (folder / CONFIG).write_text(json.dumps(json.loads((folder / CONFIG).read_text()) | changes))


def edit_weights(folder, change):
    tensors = change(safetensors.torch.load((folder / WEIGHTS).read_bytes()))
    safetensors.torch.save_file({key: each.clone() for key, each in tensors.items()}, folder / WEIGHTS)


@pytest.mark.parametrize(
    "config",
    [
        {},
        {"use_rslora": True, "r": 9, "lora_dropout": 0.3},
        {
            "rank_pattern": {"proj": 1, "layers.1.mlp.up_proj": 7, "up_proj": 2, r"0\..*\.[qk]_proj": 5},
            "alpha_pattern": {"^model.layers.0.self_attn.q_proj": 0.5, "^v_proj": 99, "o_proj": 40},
            "use_rslora": True,
        },
        {"target_modules": ["v_proj", "up_proj"], "layers_to_transform": [1]},
        {"target_modules": ["v_proj"], "layers_to_transform": 0, "layers_pattern": "layers"},
        {"target_modules": r".*\.(q|gate)_proj", "exclude_modules": ["0.mlp.gate_proj"]},
        {"target_modules": ["lm_head", "k_proj"]},
        *({"init_lora_weights": each} for each in (False, "gaussian", "orthogonal", "mica", "nora")),
    ],
    ids=str,
)
def test_updates_are_pefts(model, tmp_path, config):
    assert_as_peft(model, save_adapter(model, tmp_path, **config))


def test_transposed_layers(tmp_path):
    model = save_decoder(tmp_path / "model", "gpt2", tokenizer=False)
    assert_as_peft(
        model, save_adapter(model, tmp_path, target_modules=["c_attn", "c_proj"], fan_in_fan_out=True)
    )


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float64])
def test_any_float_type(model, folder, dtype):
    edit_weights(folder, lambda tensors: {key: each.to(dtype) for key, each in tensors.items()})
    assert_as_peft(model, folder)


@pytest.mark.parametrize("factor", [1, 1e-7, 1e7, 1e-35])
def test_fp16_holds_halves_of_any_balance(model, folder, factor):
    edit_weights(folder, lambda tensors: tensors | {A: tensors[A] * factor, B: tensors[B] / factor})
    assert_as_peft(model, folder, 1e-3, format="fp16")


def test_a_layer_whose_update_is_zero(model, folder):
    edit_weights(folder, lambda tensors: tensors | {A: tensors[A] * 1e9, B: tensors[B] * 0})
    assert_as_peft(model, folder, 1e-3, format="fp16")


def test_a_saved_adapter_opens_as_it_was(model, saved, tmp_path):
    record = record_of(model, format="fp16")
    packed = read_adapter(saved, record)
    packed.save(tmp_path / "file")
    opened = Packed.open(tmp_path / "file", record)
    (tmp_path / "file").unlink()
    for each in (opened, packed.on_disk()):
        assert np.array_equal(each.data, packed.data) and np.array_equal(each.index, packed.index)


def test_other_spellings_of_keys(model, saved, folder):
    record = record_of(model)
    edit_weights(
        folder,
        lambda tensors: {
            key.removeprefix("base_model.model.").replace(".weight", ".legal.weight"): each
            for key, each in tensors.items()
        },
    )
    (folder / CONFIG).write_text((folder / CONFIG).read_text(), "utf-8-sig", newline="\r\n")
    edit = read_adapter(folder, record)
    assert np.array_equal(edit.data, read_adapter(saved, record).data) and not edit.notes


def test_an_adapter_crosses_between_a_base_class_and_a_head_class(model, saved, tmp_path):
    inner = save_adapter(model.model, tmp_path, rank_pattern={"^layers.0.mlp.up_proj": 2})
    for folder, own, other in ((inner, model.model, model), (saved, model, model.model)):
        crossed = read_adapter(folder, record_of(other))
        assert np.array_equal(crossed.data, read_adapter(folder, record_of(own)).data)
        assert len(crossed.notes) == 1 and "another class of model" in crossed.notes[0]
    with pytest.raises(AdapterError, match=r"could be the model's 'a\.layers.* or 'b\.layers"):
        read_adapter(inner, record_of(nn.ModuleDict({"a": model.model, "b": copy.deepcopy(model.model)})))


@pytest.mark.filterwarnings("ignore:.*save_embedding_layers")
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16, torch.float64])
def test_a_copy_of_the_output_head_must_be_the_models_own(model, tmp_path, dtype):
    adapted = with_adapter(model, save_adapter(model, tmp_path, target_modules=["lm_head"]))
    adapted.to(dtype).save_pretrained(tmp_path)
    record, key = record_of(model), "base_model.model.lm_head.base_layer.weight"
    originals = {"lm_head.weight": fingerprints(model.lm_head.weight.detach().numpy())}
    assert_as_peft(model, tmp_path, originals=originals)
    with pytest.raises(AdapterError, match=f"{key}.*mode: merge"):
        read_adapter(tmp_path, record)
    edit_weights(tmp_path, lambda tensors: tensors | {key: tensors[key].index_fill(0, torch.tensor(300), 0)})
    with pytest.raises(AdapterError, match=f"{key}' differs.*mode: merge"):
        read_adapter(tmp_path, record, originals)


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        ({"use_dora": True}, "use_dora.*DoRA"),
        ({"modules_to_save": ["lm_head"]}, "modules_to_save"),
        ({"target_modules": ["embed_tokens", "q_proj"]}, "embed_tokens.lora_embedding_A.*embedding"),
        ({"lora_bias": True, "target_modules": ["q_proj"]}, "lora_bias"),
        ({"bias": "all"}, "bias' is a trained bias"),
        ({"trainable_token_indices": [0]}, "trainable_token_indices"),
        ({"layer_replication": [[0, 2], [1, 2]]}, "layer_replication"),
        ({"init_lora_weights": "pissa"}, "pissa.*changes the base"),
        ({"init_lora_weights": "olora"}, "olora.*changes the base"),
    ],
)
def test_what_cannot_be_switched_points_to_merge(model, tmp_path, config, cause):
    with pytest.raises(AdapterError, match=f"{cause}.*mode: merge"):
        read_adapter(save_adapter(model, tmp_path, **config), record_of(model))


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"peft_type": "IA3"}, "IA3.*mode: merge"),
        ({"alora_invocation_tokens": [3]}, "aLoRA.*mode: merge"),
        ({"use_something_new": True}, "use_something_new.*mode: merge"),
        ({"r": 5}, "has rank 4.*give it 5"),
        ({"r": 0}, "0 in `r`"),
        ({"lora_alpha": float("nan")}, "nan in `lora_alpha`"),
        ({"alpha_pattern": {"(": 1}}, "no regular expression"),
        ({"target_modules": ["q_proj"]}, "down_proj.*does not select"),
        ({"layers_to_transform": [0]}, r"layers\.1.*does not select"),
    ],
)
def test_a_bad_config_is_named(model, folder, changes, cause):
    edit_config(folder, **changes)
    with pytest.raises(AdapterError, match=cause):
        read_adapter(folder, record_of(model))


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda t: t | {A.replace(".1.", ".7."): t[A]}, r"layers\.7.*matches no linear layer.*another base"),
        (lambda t: t | {"stray": t[A]}, "'stray' is no part"),
        (lambda t: t | {f"{Q}.lora_A.other.weight": t[A]}, "same layer"),
        (lambda t: {key: t[key] for key in t if key != B}, f"{A}' has no lora_B"),
        (lambda t: {}, "no LoRA weights"),
        (lambda t: t | {A: t[A][:, :70]}, rf"{A}' has shape \[4, 70\].*\[4, 72\].*another base"),
        (lambda t: t | {B: t[B][:, :3]}, rf"{B}' has shape \[72, 3\]"),
        (lambda t: t | {A: t[A].repeat(3, 1), B: t[B].repeat(1, 3)}, f"{A}' has rank 12.*`max_rank` is 9"),
        (lambda t: t | {A: t[A].to(torch.int8)}, f"{A}' is I8"),
        (lambda t: t | {B: t[B].index_fill(0, torch.tensor(5), torch.nan)}, rf"{B}.*NaN at \[5, 0\]"),
        (lambda t: t | {A: t[A] * 0, B: t[B] / 0}, f"{B}.*infinity"),
        (lambda t: t | {A: t[A] * 1e12}, f"{A}.*float16 cannot hold"),
        (lambda t: t | {A: t[A].double() * 1e308, B: t[B].double() * 1e308}, f"{A}.*cannot hold"),
    ],
)
def test_a_bad_tensor_is_named(model, folder, change, cause):
    edit_weights(folder, change)
    with pytest.raises(AdapterError, match=cause):
        read_adapter(folder, record_of(model, format="fp16"))


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda path: os.truncate(path, path.stat().st_size - 1), f"cut short.*{B}"),
        (lambda path: os.truncate(path, 100), "cut short"),
        (lambda path: os.truncate(path, 0), "cut short"),
        (lambda path: os.truncate(path, 1 << 40), "belong to no tensor"),
        (lambda path: path.write_bytes(path.read_bytes().replace(b"[4,72]", b"[4,73]")), "entry for.*q_proj"),
        (lambda path: path.write_text("version https://git-lfs.github.com/spec/v1"), "git lfs pull"),
        (lambda path: path.rename(path.with_suffix(".bin")), "pickle.*save_file"),
        (lambda path: path.unlink(), f"has no {WEIGHTS}"),
        (lambda path: os.truncate(path.with_name(CONFIG), 50), f"{CONFIG} is cut short"),
        (lambda path: os.truncate(path.with_name(CONFIG), 1 << 40), "the limit is 4.0 MiB"),
        (lambda path: shutil.rmtree(path.parent), "no such folder"),
    ],
)
def test_a_bad_file_is_named(model, folder, damage, cause):
    damage(folder / WEIGHTS)
    with pytest.raises(AdapterError, match=cause):
        read_adapter(folder, record_of(model))


def test_a_closed_layer_gives_its_reason(model, saved):
    record, module = record_of(model), Q.removeprefix("base_model.model.")
    sites = [site for site in record.sites if site.module != module]
    with pytest.raises(AdapterError, match=f"{A}.*since it is shy.*mode: merge"):
        read_adapter(saved, dataclasses.replace(record, sites=sites, closed={module: "it is shy"}))


def test_a_layer_with_several_paths(model, saved):
    record, module = record_of(model), Q.removeprefix("base_model.model.")

    def read(*paths):
        sites = [
            Site(paths[0], 72, 72, list(paths[1:])) if each.module == module else each
            for each in record.sites
        ]
        return read_adapter(saved, dataclasses.replace(record, sites=sites))

    for packed in (read(module, "spare"), read("last.q_proj", module)):
        assert np.array_equal(packed.data, read(module).data) and not packed.notes
    with pytest.raises(AdapterError, match="different updates for one layer"):
        read(module, module.replace(".1.", ".0."))


def test_doubts_are_notes(model, folder):
    record = record_of(model, base="maker/small")
    for trained, doubtful in (("maker/large", True), ("Maker/Small", False), ("/models/small", False)):
        edit_config(folder, base_model_name_or_path=trained, use_something_new=False)
        assert [trained in note for note in read_adapter(folder, record).notes] == [True] * doubtful
    edit_weights(folder, lambda tensors: {key: each for key, each in tensors.items() if Q not in key})
    assert "no weights for 1 of the layers" in read_adapter(folder, record).notes[0]
