import json
import shutil
import subprocess
import sys
import weakref

import numpy as np
import pytest
import torch
from safetensors.torch import save_file

from tensorsmith.errors import ModelError, RecipeError
from tensorsmith.graph.builder import ALIASES, MODULE
from tensorsmith.progress import Progress
from tests.sources import assert_same, floats, ids, open_folder, write_model

X = {"x": ("float32", "batch", 3)}
LINEAR = "self.fc = nn.Linear(3, 5)"
TIED = """
    self.head = nn.Linear(17, 31, bias=False)
    self.table = nn.Embedding(31, 17)
    self.head.weight = self.table.weight
    self.drop = nn.Dropout(0.5)
"""


def tied_model(folder, weights):
    inputs = {"x": ("int64", "batch", "tokens")}
    return write_model(folder, inputs, TIED, "return self.head(self.drop(self.table(x)))", weights=weights)


def test_tied_bf16_weights_are_stored_once_and_freed(tmp_path, capfd):
    table = torch.randn(31, 17).bfloat16()
    save_file({"table.weight": table}, tmp_path / "w.safetensors")
    source = open_folder(tied_model(tmp_path, "w.safetensors"))
    model = assert_same(source, {"x": ids(31, 1, 1)}, {"x": ids(31, 9, 2)})
    expected = (table.float()[[[3]],] @ table.float().T).numpy()
    np.testing.assert_allclose(source.run({"x": np.array([[3]])})["output"], expected, atol=1e-5)
    (weight,) = (value for value in model.graph.initializers.values() if value.const_value.size > 100)
    assert json.loads(weight.metadata_props[ALIASES]) == ["head.weight", "table.weight"]
    assert {node.metadata_props[MODULE] for node in model.graph} == {"table", "head"}
    assert model.graph.outputs[0].shape.dims == ("batch", "tokens", 31)
    assert "bfloat16" in source.notes[0]
    assert set(source.hashes) == {"model.py", "w.safetensors"}
    assert capfd.readouterr() == ("", "")
    held = weakref.ref(source._caller.model.table.weight.untyped_storage())
    source.close()
    assert held() is None
    np.testing.assert_array_equal(weight.const_value.numpy(), table.float().numpy())


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ({"stray": torch.ones(1)}, r"missing from the file: head\.weight; not in the model: stray"),
        (
            {"state_dict": {"head.weight": torch.ones(17, 31)}},
            r"head\.weight \(float32 \[17, 31\] in the file",
        ),
        ({"head.weight": torch.ones(31, 17), "table.weight": torch.zeros(31, 17)}, "different values"),
        (torch.nn.ReLU(), "weights_only"),
    ],
)
def test_weights_that_do_not_fit_are_refused(tmp_path, content, message):
    torch.save(content, tmp_path / "w.pt")
    with pytest.raises(ModelError, match=message):
        open_folder(tied_model(tmp_path, "w.pt"))


@pytest.mark.parametrize(
    "extra", ["torch.randn(5)", "self.fc.bias.detach() * 2", "self.fc.bias.sum().item()"]
)
def test_a_weights_file_leaves_other_state_as_a_plain_build_has_it(tmp_path, extra):
    torch.save({"fc.weight": torch.zeros(5, 3), "fc.bias": torch.zeros(5)}, tmp_path / "w.pt")
    init, forward = f"{LINEAR}\nself.extra = {extra}", "return self.fc(x) * 0 + self.extra"
    found = [
        open_folder(write_model(tmp_path, X, init, forward, weights=weights)).run({"x": floats(2, 3)})[
            "output"
        ]
        for weights in ("w.pt", None)
    ]
    np.testing.assert_array_equal(*found)


def test_awkward_inputs_and_outputs(tmp_path):
    inputs = {"unused": ("int32", "other"), "add": ("float32", "batch", 3), **X}
    forward = """
        x.mul_(2)
        y = self.fc(x + add)
        return {"x": x, "same": add, "pair": (y, None, y), "bias": self.fc.bias, "none": None}
    """
    source = open_folder(
        write_model(tmp_path, inputs, LINEAR, forward, arguments="x, add, scale=1, *, unused")
    )
    batch = {"unused": ids(3, 4, dtype=np.int32), "add": floats(1, 3) + 1, "x": floats(1, 3)}
    model = assert_same(source, batch)
    assert [value.name for value in model.graph.inputs] == list(inputs)
    assert [value.name for value in model.graph.outputs] == ["x_output", "same", "pair_0", "pair_2", "bias"]
    np.testing.assert_array_equal(batch["x"], floats(1, 3))


@pytest.mark.parametrize(
    ("forward", "message"),
    [
        ("return x.reshape(int(x.shape[0]), 3)", "freezes axis 'batch'"),
        ("return x if x.sum() > 0 else -x", r"model\.py:11.*depends on a tensor's values"),
        ("return self.odd(x)", r"operator \w+\.lgamma.* in module 'odd' at .*model\.py:5"),
        ("return x + 1 if x.shape[0] < 20 else x", "axis 'batch' from 1 to 19"),
        ("return F.dropout(x)", "differs between two runs"),
        ("return self.fc(x.T)", r"in module 'fc' at .*model\.py:11"),
        ("return 3", "of type int"),
    ],
)
def test_what_cannot_be_exported_is_named(tmp_path, forward, message):
    top = "class Odd(nn.Module):\n    def forward(self, x): return x.lgamma()"
    init = f"{LINEAR}; self.odd = Odd()"
    write_model(tmp_path, X, init, forward, top=top, axes={"batch": {"opt": 7, "max": 50}})
    with pytest.raises(ModelError, match=message):
        open_folder(tmp_path).export()


def test_a_misspelt_input_gets_the_nearest_argument(tmp_path):
    write_model(tmp_path, {"histroy": ("int64", "batch")}, "pass", "return history", arguments="history")
    with pytest.raises(RecipeError, match="Did you mean 'history'") as caught:
        open_folder(tmp_path)
    assert caught.value.key == ("inputs", "histroy")


def layered_model(folder, **recipe):
    """Each limit is beyond the example's values, so that only the key's own ingredients can notice it."""
    init = f"""
        {LINEAR}
        print("building")
        self.limit = float(os.environ.get("LIMIT", 100))
        self.register_buffer("bound", torch.tensor(float(os.environ.get("BOUND", 100))), persistent=False)
    """
    top = "import os, pathlib\nHIGH = float((pathlib.Path(__file__).parent / 'high.txt').read_text())"
    forward = (
        "import sibling\nreturn self.fc(x).clamp(max=min(self.limit, HIGH, sibling.TOP)).minimum(self.bound)"
    )
    write_model(folder, X, init, forward, top=top, **recipe)
    (folder / "sibling.py").write_text("TOP = 100")
    (folder / "high.txt").write_text("100")
    return folder


def test_anything_that_feeds_the_export_changes_the_key(tmp_path, monkeypatch):
    keys = [open_folder(layered_model(tmp_path)).key]
    for name, text in {"sibling.py": "TOP = 101", "high.txt": "101"}.items():
        (tmp_path / name).write_text(text)
        keys.append(open_folder(tmp_path).key)
    for name in ("LIMIT", "BOUND"):
        monkeypatch.setenv(name, "101")
        keys.append(open_folder(tmp_path).key)
    assert len(set(keys)) == 5
    assert not {"model", "sibling"} & set(sys.modules)
    assert not (tmp_path / "__pycache__").exists()


def test_the_export_is_reused_after_a_move_and_a_change_of_passes(tmp_path, capsys):
    notes, progress = [], Progress()
    progress.note = notes.append
    first = open_folder(layered_model(tmp_path / "a"), progress)
    first.export()
    assert not notes
    assert capsys.readouterr() == ("", "building\n")
    shutil.rmtree(tmp_path / "a")
    moved = layered_model(tmp_path / "b", passes={"fuse": False})
    assert_same(open_folder(moved, progress), {"x": floats(4, 3)})
    assert "reused" in notes[0]
    code = (
        "from tensorsmith.compiler.export import *; from tensorsmith.compiler.recipe import load_recipe;"
        "print(open_source(load_recipe('b/recipe.yaml'), Progress()).key)"
    )
    other = subprocess.run(
        [sys.executable, "-c", code], cwd=tmp_path, capture_output=True, text=True, check=True
    )
    assert other.stdout.strip() == first.key


def test_two_open_models_keep_their_own_modules(tmp_path):
    one = open_folder(layered_model(tmp_path / "a"))
    (layered_model(tmp_path / "b") / "sibling.py").write_text("TOP = -99")
    two = open_folder(tmp_path / "b")
    assert [source.run({"x": floats(2, 3)})["output"].max() == -99 for source in (one, two)] == [False, True]


@pytest.mark.parametrize("kind", ["LSTM", "GRU"])
def test_a_recurrent_layers_output_keeps_its_dynamic_length(tmp_path, kind):
    inputs = {"x": ("float32", "batch", "steps", 3)}
    init = f"self.rnn = nn.{kind}(3, 4, batch_first=True); self.fc = nn.Linear(4, 2)"
    forward = "y = self.fc(self.rnn(x)[0])\nreturn y, y.flatten(1), y[:, -1]"
    model = assert_same(open_folder(write_model(tmp_path, inputs, init, forward)), {"x": floats(2, 11, 3)})
    assert model.graph.outputs[0].shape.dims == ("batch", "steps", 2)
