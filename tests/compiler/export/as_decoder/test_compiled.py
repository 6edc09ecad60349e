import numpy as np
import onnxruntime
import pytest

import tensorsmith
from tensorsmith.artifact.manifest import read_manifest
from tensorsmith.compiler.validation.again import validate_again
from tensorsmith.errors import RecipeError
from tensorsmith.progress import Progress
from tests.language_graphs import ROWS, VOCABULARY, Language


def windowed(g, q, k, v):
    return g.attend(q, k, v, g.band(6))


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = Language().save(
        tmp_path_factory.mktemp("paged"),
        mix=windowed,
        passes={"page_kv": {"block_size": 4}},
        axes={"t": {"opt": 9}},
    )
    tensorsmith.compile(folder / "recipe.yaml", folder / "artifact")
    return folder


def test_the_engine_generates_what_the_file_would(folder):
    session = onnxruntime.InferenceSession(folder / "model.onnx", providers=["CPUExecutionProvider"])
    prompts = [[3], [7, 1, 52, 0, 9, 9, 30, 2, 11], list(range(40))]
    with tensorsmith.load(folder / "artifact") as engine:
        for prompt, done in zip(prompts, engine.generate(prompts, 12), strict=True):
            ids = [*prompt, *done.token_ids][:ROWS]
            [[expected]] = session.run(None, {"tokens": np.array([ids])})
            assert len(ids) == min(len(prompt) + 12, ROWS)
            assert expected.argmax(-1)[len(prompt) - 1 : -1].tolist() == ids[len(prompt) :]
            np.testing.assert_allclose(engine.logits(ids, prefill=1), expected, 1e-4, 1e-4)


def test_validating_on_data_opens_the_source_as_a_decoder(folder):
    np.savez(folder / "ids.npz", input_ids=np.random.default_rng(0).integers(0, VOCABULARY, (3, 17)))
    _, validation = validate_again(folder / "artifact", folder / "ids.npz", None, None, Progress())
    assert validation["targets"]["cpu"]["status"] == "passed"
    assert "ids.npz" in validation["targets"]["cpu"]["data"]["description"]


def test_a_refusal_names_the_recipes_line(tmp_path):
    Language().save(tmp_path, mix=lambda g, q, k, v: g.attend(q, k, v))
    with pytest.raises(RecipeError, match=r"recipe\.yaml.*4.*is bidirectional"):
        tensorsmith.compile(tmp_path / "recipe.yaml", tmp_path / "artifact")


def test_limits_go_by_the_models_own_axis_names(folder):
    assert read_manifest(folder / "artifact").signature.axes["sequence"].opt == 9
