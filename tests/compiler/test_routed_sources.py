"""A router on an ONNX file and on a Hugging Face encoder, through the public interface."""

import json
import runpy

import numpy as np
import pytest
import torch
import transformers
from safetensors.numpy import save_file

import tensorsmith
from tensorsmith.errors import InputError
from tests.lora import save_adapter, with_adapter
from tests.onnx_files import normal
from tests.sources import ids, write_model
from tests.towers import tower_batch, tower_logits, tower_weights, write_tower

ADAPTERS = {"lora": {"a": "a", "b": "b"}, "router": {"torch": "router/model.py:build"}}


def write_router(folder, arguments, init, forward):
    write_model(folder / "router", {}, f"torch.manual_seed(0)\n{init}", forward, arguments=arguments)
    return runpy.run_path(str(folder / "router/model.py"))["build"]()


def test_an_onnx_file_with_a_smaller_table_in_its_router(tmp_path):
    router = write_router(tmp_path, "user", "self.segment = nn.Embedding(40, 2)", "return self.segment(user)")
    batch, answers = tower_batch(23), []
    batch["user"] %= 40
    for rank, name in enumerate(ADAPTERS["lora"], 2):
        down, up, weights = normal(rank, 45) / 4, normal(33, rank) / 4, tower_weights()
        (tmp_path / name).mkdir()
        tensors = {"base_model.model.second.lora_A.weight": down, "base_model.model.second.lora_B.weight": up}
        save_file(tensors, tmp_path / name / "adapter_model.safetensors")
        config = {"peft_type": "LORA", "r": rank, "lora_alpha": rank, "target_modules": ["second"]}
        (tmp_path / name / "adapter_config.json").write_text(json.dumps(config))
        answers.append(tower_logits(batch, weights | {"second": weights["second"] + up @ down}))
    out = tensorsmith.compile(
        write_tower(tmp_path, adapters=ADAPTERS, targets=["cpu", "onnx"]), tmp_path / "out"
    )

    chosen = router(torch.from_numpy(batch["user"])).argmax(1).numpy()
    assert set(chosen) == {0, 1}
    for target in ("cpu", "onnx"):
        engine = tensorsmith.load(out, target)
        found = engine.run(batch)
        assert found["adapter"].tolist() == chosen.tolist()
        np.testing.assert_allclose(found["logits"], np.choose(chosen[:, None], answers), atol=1e-5)
        with pytest.raises(InputError, match=r"user\[0\] is 45. Valid ids are 0 to 39"):
            engine.run(batch | {"user": np.full(23, 45)})


@pytest.mark.slow
def test_an_encoder_routed_by_its_tokens(tmp_path):
    torch.manual_seed(0)
    sizes = {"dim": 12, "n_layers": 1, "n_heads": 3, "hidden_dim": 20, "max_position_embeddings": 26}
    config = transformers.DistilBertConfig(vocab_size=31, initializer_range=0.3, **sizes)
    model = transformers.DistilBertModel(config).eval()
    model.save_pretrained(tmp_path / "model")
    heads = [save_adapter(model, tmp_path / name, seed) for seed, name in enumerate(ADAPTERS["lora"])]
    forward = "return (self.words(input_ids) * attention_mask.unsqueeze(2)).amax(1)"
    router = write_router(tmp_path, "input_ids, attention_mask", "self.words = nn.Embedding(31, 2)", forward)
    recipe = {"name": "encoder", "model": {"hf": "model"}, "adapters": ADAPTERS}
    (tmp_path / "recipe.yaml").write_text(json.dumps(recipe))
    engine = tensorsmith.load(tensorsmith.compile(tmp_path / "recipe.yaml", tmp_path / "out"))

    batch = {"input_ids": ids(31, 61, 3), "attention_mask": np.ones((61, 3), np.int64)}
    batch["attention_mask"][::2, 1:] = 0
    tensors = {name: torch.from_numpy(array) for name, array in batch.items()}
    with torch.no_grad():
        chosen = router(**tensors).argmax(1).numpy()
        answers = [with_adapter(model, head)(**tensors).last_hidden_state.numpy() for head in heads]
    found = engine.run(batch)
    assert found["adapter"].tolist() == chosen.tolist()
    assert set(chosen) == {0, 1}
    np.testing.assert_allclose(
        found["last_hidden_state"], np.choose(chosen[:, None, None], answers), atol=1e-4
    )
