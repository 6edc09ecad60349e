"""Opening a router: which inputs it gets, what it adds to the signature, and how its faults are told."""

from contextlib import closing
from dataclasses import replace

import numpy as np
import pytest
import torch
from safetensors.torch import save_file

from tensorsmith.compiler.export.router import open_router
from tensorsmith.compiler.recipe import load_recipe
from tensorsmith.errors import InputError, RecipeError
from tensorsmith.progress import Progress
from tensorsmith.signature import Axis, Signature, TensorSpec
from tests.graphs import run_standard
from tests.sources import floats, ids, write_model

KEY = ("adapters", "router")
SIGNATURE = Signature(
    (
        TensorSpec("user", "int64", ("rows",), 0, (0, 49), smallest_table=50),
        TensorSpec("place.1", "int32", ("rows", "visits"), 0),
        TensorSpec("dense", "float32", ("rows", 5), 0),
        TensorSpec("shared", "float32", (5,)),
    ),
    (),
    {"rows": Axis(1, 16, 256), "visits": Axis(1, 4, 9)},
)


def open_written(folder, arguments, forward, init="self.gate = nn.Linear(5, 3)", **router):
    write_model(folder, {}, init, forward, arguments=arguments)
    (folder / "net.onnx").touch()
    section = ", ".join(f"{key}: {value}" for key, value in ({"torch": "model.py:build"} | router).items())
    (folder / "recipe.yaml").write_text(
        f"name: net\nmodel: {{onnx: net.onnx}}\nadapters: {{lora: {{a: ./, b: ./, c: ./}}, router: {{{section}}}}}"
    )
    return open_router(load_recipe(folder / "recipe.yaml"), SIGNATURE, Progress())


def batch_of(rows, visits):
    places = ids(7, rows, visits, dtype=np.int32)
    return {"user": ids(30, rows), "place.1": places, "dense": floats(rows, 5), "shared": floats(5)}


def test_the_export_equals_the_module_and_its_lookups_narrow_the_ids(tmp_path):
    init = "self.user, self.place = nn.Embedding(30, 3), nn.EmbeddingBag(7, 3)"
    forward = 'return {"scores": self.user(user) + self.place(others["place.1"])}'
    with closing(open_written(tmp_path, "user, **others", forward, init)) as router:
        graph, batch = router.export(), batch_of(11, 6)
        [found] = run_standard(graph, batch).values()
        np.testing.assert_allclose(found, router.run(batch)["output"], atol=1e-6)
        narrowed = router.narrow(SIGNATURE, graph)
    assert [spec.id_range for spec in narrowed.inputs] == [(0, 29), (0, 6), None, None]
    assert replace(narrowed, inputs=SIGNATURE.inputs) == SIGNATURE
    with pytest.raises(InputError, match=r"user\[0\] is 30. Valid ids are 0 to 29"):
        narrowed.conform(batch | {"user": np.full(11, 30)})


def test_weights_are_loaded_and_decide_the_key(tmp_path):
    keys, batch = set(), batch_of(4, 2)
    for scale in (1, 2):
        weight, bias = scale * floats(3, 5), floats(3)
        save_file(
            {"gate.weight": torch.tensor(weight), "gate.bias": torch.tensor(bias)}, tmp_path / "r.safetensors"
        )
        forward = "return self.gate(dense) * gain"
        with closing(open_written(tmp_path, "dense, gain=2", forward, weights="r.safetensors")) as router:
            expected = 2 * (batch["dense"] @ weight.T + bias)
            np.testing.assert_allclose(router.run(batch)["output"], expected, atol=1e-5)
            assert set(router.hashes) == {"model.py", "r.safetensors"}
            assert "'gain' is no input" in router.notes[0]
            keys.add(router.key)
    assert len(keys) == 2


@pytest.mark.parametrize(
    ("arguments", "forward", "words"),
    [
        ("dens", "return self.gate(dens)", "takes 'dens', which is no input.*user, place.1, dense, shared"),
        ("*all", "return torch.zeros(1, 3)", "takes no input"),
        ("shared", "return self.gate(shared)[None]", "none of the router's inputs has the axis 'rows'"),
        ("dense", "return dense", r"gave float32 \[16, 5\] for 16 rows.*\[16, 3\]"),
        ("dense", "return self.gate(dense).mean(0, True)", r"gave float32 \[1, 3\] for 16 rows"),
        ("dense", "return self.gate(dense).long()", r"gave int64 \[16, 3\]"),
        ("dense", "return self.gate(dense), dense", r"gave float32 \[16, 3\] and float32 \[16, 5\]"),
        ("dense", "return self.gate(dense.T)", "in the router: forward.. on an example"),
    ],
)
def test_a_wrong_module_is_refused(tmp_path, arguments, forward, words):
    with pytest.raises(RecipeError, match=words) as caught:
        open_written(tmp_path, arguments, forward)
    assert caught.value.key == (*KEY, "torch")


@pytest.mark.parametrize(
    ("settings", "words", "key"),
    [
        ({"weights": "stray.safetensors"}, "not in the model: extra", ("weights",)),
        ({"torch": "model.py:biuld"}, "Did you mean 'build'", ("torch",)),
    ],
)
def test_a_wrong_section_is_refused_at_its_key(tmp_path, settings, words, key):
    state = {"gate.weight": torch.ones(3, 5), "gate.bias": torch.ones(3), "extra": torch.ones(1)}
    save_file(state, tmp_path / "stray.safetensors")
    with pytest.raises(RecipeError, match=words) as caught:
        open_written(tmp_path, "dense", "return self.gate(dense)", **settings)
    assert caught.value.key == (*KEY, *key)
