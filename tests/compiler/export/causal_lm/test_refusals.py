import pytest
import torch
from transformers.models.llama import modeling_llama as llama

from tensorsmith.errors import ModelError
from tests.decoders import open_decoder, save_decoder

ONE_LAYER = {"num_hidden_layers": 1}


@pytest.mark.parametrize(
    ("family", "config", "message"),
    [
        ("bloom", {}, r"h\.0\.self_attention .* ALiBi"),
        ("falcon", {"alibi": True}, "mask of its own, as ALiBi"),
        ("gpt_oss", {}, r"layers\.0\.self_attn .* sinks"),
        # The chunks are longer than any sequence that export runs.
        ("llama4_text", {"attention_chunk_size": 64, "intermediate_size_mlp": 20}, "chunked"),
        ("llama", {"is_causal": False}, "bidirectional"),
        ("xglm", ONE_LAYER, "not through transformers' attention interface.* no standard `Attention`"),
        ("mamba", {}, r"layers\.0\.mixer .* state-space"),
        ("lfm2", {"layer_types": ["full_attention", "conv"]}, r"layers\.1\.conv .* convolutional"),
        ("roberta", {"is_decoder": True}, "position_ids from 0"),
        ("mixtral", {"hidden_act": "relu2"}, r"layers\.0\.mlp\.experts .* unusual activation"),
    ],
)
def test_what_the_step_cannot_express_is_refused_by_name(tmp_path, family, config, message):
    save_decoder(tmp_path / "model", family, tokenizer=False, **config)
    with pytest.raises(ModelError, match=message):
        open_decoder(tmp_path).export()


def own_positions(forward, self, x, position_ids):
    return forward(self, x, torch.arange(x.shape[1])[None])


def stretched_by_the_longest(forward, self, x, position_ids):
    return forward(self, x, position_ids / (position_ids.max() / 100).clamp(min=1))


def faint_mixing(forward, self, x):
    return forward(self, x + 1e-9 * x.roll(1, 1))


def limited_capacity(forward, self, x):
    return forward(self, x) * ((x[..., :1] > 0).cumsum(1) <= 13) * ((x[..., :1] <= 0).cumsum(1) <= 13)


def warmer_far_out(forward, self, x):
    return forward(self, x) * (1 + torch.arange(x.shape[1]) // 200)[:, None]


@pytest.mark.parametrize(
    ("kind", "change", "message"),
    [
        (llama.LlamaRotaryEmbedding, own_positions, "ignores position_ids"),
        (llama.LlamaRotaryEmbedding, stretched_by_the_longest, "depends on the longest sequence"),
        (llama.LlamaMLP, faint_mixing, r"layers\.0\.mlp .* mixes tokens outside attention"),
        (llama.LlamaMLP, limited_capacity, "limited capacity"),
        (llama.LlamaMLP, warmer_far_out, r"layers\.0\.mlp .* counts positions"),
    ],
)
def test_a_token_must_depend_on_itself_alone(tmp_path, monkeypatch, kind, change, message):
    save_decoder(tmp_path / "model", tokenizer=False, **ONE_LAYER)
    forward = kind.forward
    monkeypatch.setattr(kind, "forward", lambda *args, **kwargs: change(forward, *args, **kwargs))
    with pytest.raises(ModelError, match=message):
        open_decoder(tmp_path).export()
