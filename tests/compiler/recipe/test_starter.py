import json
import re
import sys

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper

from tensorsmith.compiler.recipe import load_recipe
from tensorsmith.compiler.recipe.starter import starter_recipe
from tensorsmith.errors import MissingExtraError, ModelError

TABLE = 'user: "ids" #1'
TEXT = {"model_type": "bert", "vocab_size": 9, "architectures": ["BertForSequenceClassification"]}


def started(model, folder):
    """The recipe as it is written, and with every option turned on."""
    folder.mkdir(exist_ok=True)
    text = starter_recipe(str(model), folder)
    options = re.sub(r"(?m)^( *)# ", r"\1", text)
    for name in re.findall(r"(?m)^  (?:calibration|validation|weights): (?!generated)(\S+)", options):
        (folder / name).touch()
    (folder / "plain.yaml").write_text(text)
    (folder / "full.yaml").write_text(options)
    return load_recipe(folder / "plain.yaml"), load_recipe(folder / "full.yaml").recipe


def save_config(folder, config):
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def test_onnx_recipe_names_the_real_axes_and_tables(tmp_path):
    graph = helper.make_graph(
        [helper.make_node("Gather", [TABLE, "ids"], ["y"])],
        "lookup",
        [helper.make_tensor_value_info("ids", onnx.TensorProto.INT64, ["rows", "on"])],
        [helper.make_tensor_value_info("y", onnx.TensorProto.FLOAT, ["rows", "on", 3])],
        [numpy_helper.from_array(np.ones((5, 3), np.float32), TABLE)],
    )
    onnx.save(helper.make_model(graph), path := tmp_path / "modèle: #2.onnx")
    plain, full = started(path, tmp_path / "elsewhere")
    assert plain.resolve(plain.recipe.model.onnx).samefile(path)
    assert plain.recipe.passes.model_fields_set == set()
    assert list(full.axes) == ["rows", "on"]
    assert (full.passes.quantize, full.passes.quantize_tables.tables) == (None, {TABLE: "int8"})


def test_folders_of_text_and_vision_models(tmp_path):
    plain, full = started(save_config(tmp_path / "2024", TEXT), tmp_path)
    assert (plain.recipe.name, plain.recipe.model.hf) == ("2024", "./2024")
    assert (list(full.axes), full.gates.metric) == (["batch", "sequence"], "accuracy")
    _, full = started(save_config(tmp_path / "v", {"model_type": "resnet", "num_channels": 3}), tmp_path)
    assert (list(full.axes), full.passes.quantize_tables) == (["batch"], None)


def test_a_decoder_starts_with_int4_calibrated_on_its_own_text(tmp_path):
    config = {"model_type": "gpt2", "architectures": ["GPT2LMHeadModel"], "n_positions": 40}
    plain, full = started(save_config(tmp_path / "d", config), tmp_path)
    assert (plain.recipe.passes.quantize.weights, plain.recipe.data.calibration) == ("int4", "generated")
    assert (full.axes["sequence"].max, full.passes.page_kv.dtype, full.gates.max_kl) == (40, "fp16", 0.15)


def test_a_script_gives_the_arguments_of_forward(tmp_path):
    (tmp_path / "m.py").write_text("class M:\n  def forward(self, user, items): ...\ndef build(): return M()")
    plain, _ = started(f"{tmp_path}/m.py:build", tmp_path)
    assert (plain.recipe.model.torch, list(plain.recipe.inputs)) == ("m.py:build", ["user", "items"])


def test_hub_ids(tmp_path, monkeypatch):
    hub = pytest.importorskip("huggingface_hub")
    config = save_config(tmp_path / "cache", TEXT) / "config.json"

    def download(name, file):
        if name != "org/found":
            raise OSError("404")
        return config

    monkeypatch.setattr(hub, "hf_hub_download", download)
    assert started("org/found", tmp_path)[0].recipe.model.hf == "org/found"
    with pytest.raises(ModelError, match="not found on the Hugging Face hub"):
        starter_recipe("org/absent", tmp_path)
    monkeypatch.setitem(sys.modules, "huggingface_hub", None)
    with pytest.raises(MissingExtraError, match="export"):
        starter_recipe("org/found", tmp_path)


def test_what_cannot_start_a_recipe(tmp_path):
    translator = save_config(tmp_path / "t", TEXT | {"is_encoder_decoder": True})
    (tmp_path / "bad.onnx").write_text("hello")
    for model, message in [
        (translator, "encoder-decoder.*not supported in this version"),
        (tmp_path, "no config.json"),
        ("absent.onnx", "does not exist"),
        (tmp_path / "bad.onnx", "not an ONNX model"),
    ]:
        with pytest.raises(ModelError, match=message):
            starter_recipe(str(model), tmp_path)
