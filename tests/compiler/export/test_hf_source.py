import json

import numpy as np
import pytest
import torch
import transformers
from PIL import Image

from tensorsmith.errors import DataError, ModelError, RecipeError
from tests.graphs import op_types
from tests.sources import assert_same, floats, ids, open_folder

LAYERS = {"hidden_size": 12, "num_hidden_layers": 1, "num_attention_heads": 3, "intermediate_size": 20}
TEXT = {"vocab_size": 31, "max_position_embeddings": 26}
STAGES = {"hidden_sizes": [8, 12], "depths": [1, 1]}


def save(folder, name, config=None, **settings):
    kind = getattr(transformers, name)
    torch.manual_seed(0)
    model = kind(kind.config_class(**settings))
    for parameter in model.parameters():
        parameter.data.add_(torch.randn_like(parameter) * 0.1)
    model.save_pretrained(folder / "model")
    path = folder / "model" / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | (config or {})))
    (folder / "recipe.yaml").write_text("name: net\nmodel: {hf: model}\n")
    return folder


@pytest.mark.parametrize(
    ("name", "settings", "inputs", "longest"),
    [
        ("BertModel", LAYERS, 3, 26),
        ("RobertaForMaskedLM", LAYERS | {"type_vocab_size": 1}, 2, 24),
        (
            "DistilBertForSequenceClassification",
            {"dim": 12, "n_layers": 1, "n_heads": 3, "hidden_dim": 20},
            2,
            26,
        ),
    ],
)
def test_encoders_equal_pytorch_under_left_padding(tmp_path, name, settings, inputs, longest):
    source = open_folder(save(tmp_path, name, **TEXT, **settings))
    assert source.default_axes["sequence"].max == longest
    assert source.preprocessing.texts is None

    def batch(rows, length):
        mask = (np.arange(length) >= np.arange(rows)[:, None] * 2).astype(np.int64)
        given = {
            "input_ids": ids(29, rows, length) + 2,
            "attention_mask": mask,
            "token_type_ids": ids(2, rows, length),
        }
        return dict(list(given.items())[:inputs])

    model = assert_same(source, batch(1, 1), batch(3, longest), batch(4, 5))
    assert len(model.graph.inputs) == inputs
    assert "Attention" in op_types(model)


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("ViTForImageClassification", LAYERS | {"image_size": 32, "patch_size": 8}),
        ("ResNetForImageClassification", STAGES | {"embedding_size": 8}),
        ("ConvNextForImageClassification", STAGES | {"num_stages": 2}),
    ],
)
def test_vision_models_equal_pytorch(tmp_path, name, settings):
    save(tmp_path, name, id2label={0: "cat", 1: "dog"}, **settings)
    processor = {"image_processor_type": "ViTImageProcessor", "size": {"height": 32, "width": 32}}
    (tmp_path / "model" / "preprocessor_config.json").write_text(json.dumps(processor))
    Image.fromarray(ids(255, 50, 41, dtype=np.uint8)).save(tmp_path / "grey.png")
    source = open_folder(tmp_path)
    pictures = source.preprocessing.pictures([tmp_path / "grey.png"])
    assert_same(source, pictures, {"pixel_values": floats(5, 3, 32, 32)})
    assert source.preprocessing.labels == {"cat": 0, "dog": 1}
    with pytest.raises(DataError, match=r"recipe\.yaml"):
        source.preprocessing.pictures([tmp_path / "recipe.yaml"])


def test_texts_are_cut_and_padded(tmp_path):
    save(tmp_path, "BertModel", **TEXT, **LAYERS)
    (tmp_path / "model" / "vocab.txt").write_text("[PAD]\n[UNK]\n[CLS]\n[SEP]\n[MASK]\ngood\nfilm\n")
    batch = open_folder(tmp_path).preprocessing.texts(["good", "film good film film"], 4)
    assert batch["input_ids"].tolist() == [[2, 5, 3, 0], [2, 6, 5, 3]]
    assert batch["attention_mask"].tolist() == [[1, 1, 1, 0], [1, 1, 1, 1]]


@pytest.mark.parametrize(
    ("saved", "config", "message"),
    [
        ("BertModel", {"architectures": ["BertForSequenceClassification"]}, r"missing.*classifier\.weight"),
        (
            "BertForSequenceClassification",
            {"architectures": ["BertModel"]},
            r"not in the model.*classifier\.weight",
        ),
        ("BertModel", {"intermediate_size": 21}, r"wrong shape.*intermediate\.dense"),
        ("BertModel", {"model_type": "llama", "architectures": ["LlamaModel"]}, "a decoder.*not supported"),
        ("BertModel", {"model_type": "t5", "classifier_dropout": 0.0}, "encoder-decoder.*not supported"),
        ("BertModel", {"model_type": "custom", "auto_map": {"AutoConfig": "code.Config"}}, "never runs"),
    ],
)
def test_a_checkpoint_that_does_not_fit_is_refused(tmp_path, saved, config, message):
    with pytest.raises(ModelError, match=message):
        open_folder(save(tmp_path, saved, config, **TEXT, **LAYERS))


def test_a_pretraining_head_is_left_out_with_a_note(tmp_path):
    source = open_folder(save(tmp_path, "BertForPreTraining", {"architectures": None}, **TEXT, **LAYERS))
    assert "cls.predictions" in source.notes[0]


def test_a_sequence_longer_than_the_positions_is_refused(tmp_path):
    save(tmp_path, "BertModel", **TEXT, **LAYERS)
    (tmp_path / "recipe.yaml").write_text("name: net\nmodel: {hf: model}\naxes: {sequence: {max: 27}}\n")
    with pytest.raises(RecipeError, match="26 tokens"):
        open_folder(tmp_path)
