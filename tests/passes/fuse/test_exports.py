"""Real architectures, through our exporter and through PyTorch's own, against PyTorch."""

import textwrap

import numpy as np
import pytest
import torch
import transformers

from tensorsmith.passes.recognise import Recognise
from tests.graphs import run_standard
from tests.passes.fuse.fusing import fused_model
from tests.sources import open_folder

pytestmark = pytest.mark.filterwarnings("ignore")

ROUTES = pytest.mark.parametrize("route", ["ours", "opset 17", "opset 17, eager attention"])
LAYERS = {"hidden_size": 12, "num_hidden_layers": 2, "num_attention_heads": 3, "intermediate_size": 20}
ATTENTION = ["Linear", "Split", "Attention", "Linear"]
ENCODER_LAYER = [*ATTENTION, "LayerNormalization", "Linear", "Linear", "LayerNormalization"]


class FirstOutput(torch.nn.Module):
    def __init__(self, inner, names):
        super().__init__()
        self.inner, self.names = inner, names

    def forward(self, *values):
        result = self.inner(**dict(zip(self.names, values, strict=True)))
        return result if isinstance(result, torch.Tensor) else result[0]


def disturbed(model):
    torch.manual_seed(0)
    for name, tensor in model.state_dict().items():
        if tensor.is_floating_point():
            tensor.add_(torch.rand_like(tensor) if "running_var" in name else torch.randn_like(tensor) * 0.1)
    return model.eval()


def export_stock(folder, model, example, axes):
    torch.onnx.export(
        FirstOutput(model, list(example)).eval(),
        tuple(map(torch.from_numpy, example.values())),
        folder / "model.onnx",
        opset_version=17,
        dynamo=False,
        input_names=list(example),
        dynamic_axes={name: dict(enumerate(axes)) for name in example},
    )
    (folder / "recipe.yaml").write_text("name: net\nmodel: {onnx: model.onnx}\n")


def fused_export(folder, route, model, feeds):
    from_onnx = route != "ours"
    graph = Recognise(from_onnx=from_onnx)(open_folder(folder).export()).model
    result = fused_model(graph, feeds, from_onnx)
    with torch.no_grad():
        expected = FirstOutput(model, list(feeds))(*map(torch.from_numpy, feeds.values()))
    np.testing.assert_allclose(next(iter(run_standard(result.model, feeds).values())), expected, atol=1e-4)
    return result


def fused_hf(folder, route, name, settings, batch, axes):
    kind = getattr(transformers, name)
    eager = {"attn_implementation": "eager"} if "eager" in route else {}
    model = disturbed(kind(kind.config_class(**settings, **eager)))
    if route == "ours":
        model.save_pretrained(folder / "model")
        (folder / "recipe.yaml").write_text("name: net\nmodel: {hf: model}\n")
    else:
        export_stock(folder, model, batch(2, 7), axes)
    return fused_export(folder, route, model, batch(4, 5))


def text(rows, length):
    """Padded batches, of which the fourth row is all padding."""
    ids = np.random.default_rng(0).integers(0, 31, (rows, length))
    return {
        "input_ids": ids,
        "attention_mask": (np.arange(length) < length - 2 * np.arange(rows)[:, None]) * 1,
    }


def typed_text(rows, length):
    batch = text(rows, length)
    return batch | {"token_type_ids": batch["input_ids"] % 2}


def pictures(rows, length):
    return {"pixel_values": np.random.default_rng(0).normal(size=(rows, 3, 224, 224)).astype(np.float32)}


@ROUTES
def test_distilbert(tmp_path, route):
    settings = {"vocab_size": 31, "dim": 12, "n_layers": 2, "n_heads": 3, "hidden_dim": 20}
    result = fused_hf(tmp_path, route, "DistilBertModel", settings, text, ["batch", "sequence"])
    assert result.ops[-8:] == ENCODER_LAYER
    first, second = (node.inputs[3] for node in result.model.graph if node.op_type == "Attention")
    assert first is second
    found = [
        (len(each.parts), each.bias is not None, each.activation, bool(each.residual))
        for each in result.layers
    ]
    layer = [
        (3, True, "none", False),
        (1, True, "none", True),
        (1, True, "gelu", False),
        (1, True, "none", True),
    ]
    assert found == layer * 2
    assert (result.counts["Transpose"], result.counts["EmbeddingBag"], result.log.declined) == (0, 1, [])


@pytest.mark.parametrize("route", ["ours", "opset 17"])
def test_bert_with_the_tanh_gelu(tmp_path, route):
    settings = LAYERS | {"vocab_size": 31, "hidden_act": "gelu_new"}
    result = fused_hf(
        tmp_path, route, "BertForSequenceClassification", settings, typed_text, ["batch", "sequence"]
    )
    assert result.ops[-11:] == [*ENCODER_LAYER, "Gather", "Linear", "Linear"]
    assert [layer.activation for layer in result.layers[-4:]] == ["gelu_tanh", "none", "tanh", "none"]
    assert [len(bag) for bag in result.bags] == [3]


@pytest.mark.parametrize("route", ["ours", "opset 17"])
def test_vit(tmp_path, route):
    settings = LAYERS | {"image_size": 224, "patch_size": 56}
    result = fused_hf(tmp_path, route, "ViTForImageClassification", settings, pictures, ["batch"])
    layer = ["LayerNormalization", *ATTENTION, "LayerNormalization", "Linear", "Linear"]
    assert result.ops[-19:] == [*layer, *layer, "LayerNormalization", "Gather", "Linear"]


@pytest.mark.parametrize("route", ["ours", "opset 17"])
def test_resnet(tmp_path, route):
    settings = {"hidden_sizes": [8, 12], "depths": [1, 1], "embedding_size": 4}
    result = fused_hf(tmp_path, route, "ResNetForImageClassification", settings, pictures, ["batch"])
    assert (result.counts["Conv"], result.counts["BatchNormalization"], result.counts["Add"]) == (9, 0, 2)


LLAMA_BLOCK = """
    import torch
    from transformers import LlamaConfig
    from transformers.models.llama import modeling_llama as llama

    class Block(torch.nn.Module):
        def __init__(self):
            super().__init__()
            config = LlamaConfig(
                hidden_size=24, num_attention_heads=4, num_key_value_heads=2, intermediate_size=20,
                attn_implementation="eager",
            )
            self.layer, self.rotary = llama.LlamaDecoderLayer(config, 0), llama.LlamaRotaryEmbedding(config)

        def forward(self, x):
            positions = torch.arange(x.shape[1])[None]
            mask = torch.where(positions > positions.T, torch.finfo(x.dtype).min, 0.0)
            return self.layer(x, attention_mask=mask, position_embeddings=self.rotary(x, positions))
"""


@pytest.mark.parametrize("route", ["ours", "opset 17"])
def test_a_llama_block(tmp_path, route):
    code, names = textwrap.dedent(LLAMA_BLOCK), {}
    exec(code, names)
    model, random = disturbed(names["Block"]()), np.random.default_rng(0)
    if route == "ours":
        torch.save(model.state_dict(), tmp_path / "weights.pt")
        (tmp_path / "model.py").write_text(f"{code}\ndef build():\n    return Block()\n")
        (tmp_path / "recipe.yaml").write_text(
            "name: net\nmodel: {torch: 'model.py:build', weights: weights.pt}\n"
            "inputs: {x: {dtype: float32, shape: [batch, sequence, 24]}}\n"
        )
    else:
        export_stock(
            tmp_path, model, {"x": random.normal(size=(2, 7, 24)).astype("f")}, ["batch", "sequence"]
        )
    result = fused_export(tmp_path, route, model, {"x": random.normal(size=(3, 5, 24)).astype("f")})
    assert result.ops[-4:] == ["Linear", "RMSNormalization", "Linear", "Linear"]
    assert [len(layer.parts) for layer in result.layers] == [3, 1, 2, 1]
    assert result.layers[2].activation == "swiglu"
    assert (result.counts["RMSNormalization"], result.counts["Attention"]) == (2, 1), result.log.declined
