import json

import numpy as np
import pytest
import torch
import transformers

from tensorsmith.dialect import causal_attention, experts
from tensorsmith.graph.builder import ALIASES
from tests.decoders import VOCABULARY, open_decoder, save_decoder, source_logits
from tests.graphs import op_types, run_standard
from tests.sources import ids


def step(graph, sequences, rows):
    feeds = {
        "input_ids": np.concatenate(sequences),
        "position_ids": np.concatenate([np.arange(len(each)) for each in sequences]),
        "logit_rows": np.array(rows, np.int64),
    }
    return run_standard(graph, feeds)["logits"]


def test_a_step_of_packed_sequences_from_a_bf16_mixture(tmp_path):
    config = {"tie_word_embeddings": True, "sliding_window": 19, "output_router_logits": True}
    model = save_decoder(tmp_path / "model", "mixtral", hidden_act="gelu_pytorch_tanh", **config)
    model.to(torch.bfloat16).save_pretrained(tmp_path / "model")
    model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "model", dtype=torch.float32)
    source = open_decoder(tmp_path)
    graph = source.export()

    sequences = [ids(VOCABULARY, length) for length in (41, 1, 9)]
    expected = np.concatenate([source_logits(model, each) for each in sequences])
    rows = [50, 3, 41, 40, 3]
    np.testing.assert_allclose(step(graph, sequences, rows), expected[rows], atol=1e-4)
    np.testing.assert_allclose(step(graph, sequences[1:2], [0]), expected[41:42], atol=1e-4)
    assert step(graph, sequences, []).shape == (0, VOCABULARY)
    np.testing.assert_allclose(
        source.run({"input_ids": sequences[0][None]})["logits"][0], expected[:41], atol=1e-4
    )

    layers = [causal_attention.read(node) for node in graph.graph if causal_attention.matches(node)]
    assert [(each.shape.module, each.shape.kv_heads, each.shape.window) for each in layers] == [
        (f"model.layers.{index}.self_attn", 2, 19) for index in range(2)
    ]
    assert all(each.positions is graph.graph.inputs[1] for each in layers)
    mixtures = [experts.read(node) for node in graph.graph if experts.matches(node)]
    assert [each.activation for each in mixtures] == ["gelu_tanh"] * 2
    assert not {"Range", "Where", "Trilu"} & set(op_types(graph))
    weights = graph.graph.initializers
    assert model.state_dict().keys() - weights.keys() == {"lm_head.weight"}
    assert "lm_head.weight" in json.loads(weights["model.embed_tokens.weight"].metadata_props[ALIASES])


LONGROPE = {"short_factor": [1.1] * 6, "long_factor": [3.0] * 6, "original_max_position_embeddings": 24}


@pytest.mark.parametrize(("kind", "parameters", "context"), [("longrope", LONGROPE, 24), ("dynamic", {}, 40)])
def test_the_context_ends_where_the_frequencies_would_switch(tmp_path, kind, parameters, context):
    rope = {"rope_type": kind, "rope_theta": 100.0, "factor": 2.0, **parameters}
    model = save_decoder(
        tmp_path / "model", num_hidden_layers=1, max_position_embeddings=40, rope_parameters=rope
    )
    source = open_decoder(tmp_path)
    assert source.decoder.context == context
    assert kind in source.decoder.context_reason
    assert kind in source.notes[0]
    longer = ids(VOCABULARY, context + 1)
    expected = source_logits(model, longer[:-1])
    assert np.abs(source_logits(model, longer)[:-1] - expected).max() > 1e-2
    source.run({"input_ids": longer[None]})
    np.testing.assert_allclose(step(source.export(), [longer[:-1]], range(context)), expected, atol=1e-4)
