"""One short run of a pretrained language model, from its recipe to its text."""

import numpy as np
import pytest
import torch
import transformers

import tensorsmith
from tests.decoders import source_logits

NAME = "distilbert/distilgpt2"
RECIPE = f"""
model: {{hf: {NAME}}}
axes: {{sequence: {{opt: 16, max: 48}}}}
data: {{validation: text.txt}}
passes: {{quantize: {{weights: int8}}}}
"""
TEXT = (
    "The lighthouse keeper climbed the stairs each evening, trimmed the wick, and watched the ships go by. "
)


@pytest.mark.slow
def test_distilgpt2_in_int8_writes_what_its_source_finds_likeliest(tmp_path):
    (tmp_path / "recipe.yaml").write_text(RECIPE)
    (tmp_path / "text.txt").write_text(TEXT * 3)
    out = tensorsmith.compile(tmp_path / "recipe.yaml", tmp_path / "out")
    # 82 million weights, with the tied table among them once.
    assert (out / "cpu/model.onnx.data").stat().st_size < 90e6

    tokenizer, prompt = transformers.AutoTokenizer.from_pretrained(NAME), "Café 灯台: the keeper said that"
    with tensorsmith.load(out) as engine:
        (done,) = engine.generate([prompt], 24)
        assert "".join(piece.text for piece in engine.stream(prompt, 24)) == done.text
    assert done.text == tokenizer.decode(done.token_ids)

    model = transformers.AutoModelForCausalLM.from_pretrained(NAME, dtype=torch.float32)
    logits = source_logits(model, tokenizer(prompt)["input_ids"] + done.token_ids[:-1])[-24:]
    assert np.all(logits.max(axis=1) - logits[np.arange(24), done.token_ids] < 0.5)
