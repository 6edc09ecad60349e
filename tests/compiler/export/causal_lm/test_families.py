import numpy as np
import pytest

import tensorsmith
from tensorsmith.compiler.validation.decoder.exam import DecoderExam
from tests.decoders import VOCABULARY, save_decoder, source_logits
from tests.sources import ids

SCALED = {"rope_theta": 100.0, "factor": 4.0, "original_max_position_embeddings": 64}
ONE_LAYER = {"num_hidden_layers": 1}
FAMILIES = {
    "llama": {
        "rope_parameters": SCALED | {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0},
        "tie_word_embeddings": True,
        **ONE_LAYER,
    },
    # Only the second layer has a window, and it is longer than any sequence that export runs.
    "qwen2": {"use_sliding_window": True, "sliding_window": 17, "max_window_layers": 1},
    "qwen3": {"rope_parameters": SCALED | {"rope_type": "yarn"}, **ONE_LAYER},
    "mistral": {"rope_parameters": {"rope_type": "linear", "rope_theta": 100.0, "factor": 3.0}, **ONE_LAYER},
    "gemma2": {},
    "phi3": {"partial_rotary_factor": 0.5, **ONE_LAYER},
    "gpt2": {"scale_attn_by_inverse_layer_idx": True},
    "mixtral": ONE_LAYER,
    "granitemoe": ONE_LAYER,
    "opt": ONE_LAYER,
    # Attention that bypasses the interface, with a slice of a stored mask in each layer.
    "gpt_neo": {"attention_types": [[["global", "local"], 1]], "window_size": 7},
    # Latent attention with values of another size, rotary in complex numbers, and shared experts.
    "deepseek_v2": {
        "num_key_value_heads": 6,
        "head_dim": 8,
        "qk_rope_head_dim": 8,
        "qk_nope_head_dim": 10,
        "v_head_dim": 14,
        "kv_lora_rank": 16,
        "q_lora_rank": 20,
        "n_routed_experts": 5,
        **ONE_LAYER,
    },
}


@pytest.mark.parametrize("family", FAMILIES)
def test_a_compiled_family_equals_transformers(tmp_path, monkeypatch, family):
    monkeypatch.setattr(DecoderExam, "time", lambda *given, **options: {})
    model = save_decoder(tmp_path / "model", family, **FAMILIES[family])
    (tmp_path / "recipe.yaml").write_text("name: net\nmodel: {hf: ./model}\naxes: {sequence: {max: 70}}\n")
    tokens = ids(VOCABULARY, 45).tolist()
    with tensorsmith.load(tensorsmith.compile(tmp_path / "recipe.yaml", tmp_path / "out")) as engine:
        np.testing.assert_allclose(engine.logits(tokens, prefill=30), source_logits(model, tokens), atol=2e-4)
        prompts = [tokens[:1], tokens[:33]]
        for prompt, done in zip(prompts, engine.generate(prompts, 6, ignore_eos=True), strict=True):
            best = source_logits(model, [*prompt, *done.token_ids]).argmax(-1)
            assert list(done.token_ids) == best[len(prompt) - 1 : -1].tolist()
