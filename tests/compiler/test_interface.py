import numpy as np
import pytest

import tensorsmith
from tensorsmith.artifact.manifest import read_manifest
from tensorsmith.errors import InputError
from tests.sources import floats, ids, open_folder, write_model

X = {"x": ["float32", "batch", 3]}
LENGTHS = np.array([0, 3, 1, 0])
BOUNDS = np.array([0, 0, 3, 4, 4])


def compiled(folder, inputs, init, forward, *batches, **recipe):
    """The artifact, once it has equalled the source on `batches`."""
    write_model(folder, inputs, init, forward, **recipe)
    path = tensorsmith.compile(folder / "recipe.yaml", out=folder / "out")
    source = open_folder(folder)
    with tensorsmith.load(path) as engine:
        for batch in batches:
            found, expected = engine.run(batch)["output"], source.run(batch)["output"]
            np.testing.assert_allclose(found, expected, atol=1e-5, strict=True)
    return path


def assert_refused(path, batch, message):
    with tensorsmith.load(path) as engine, pytest.raises(InputError, match=message):
        engine.run(batch)


@pytest.mark.parametrize(
    ("axis", "last", "offsets", "cuts", "bad", "message"),
    [
        ("bags", False, "cuts", BOUNDS[:-1], [0, 3, 2, 4], r"cuts\[2\] is 2"),
        ("bounds", False, "cuts[:-1]", BOUNDS, [0, 0, 3, 3, 3], "the last is 4"),
        ("batch", False, "cuts.cumsum(0) - cuts", LENGTHS, [2, -1, 3, 0], r"cuts\[1\] is -1"),
        ("batch", True, "F.pad(cuts.cumsum(0), (1, 0))", LENGTHS, [1, 1, 1, 0], "adds up to 3"),
    ],
)
def test_each_way_to_cut_bags_is_known_as_one(tmp_path, axis, last, offsets, cuts, bad, message):
    inputs = {"flat": ["int64", "n"], "cuts": ["int64", axis], **X}
    batch = {"flat": ids(11, 4), "cuts": cuts, "x": floats(4, 3)}
    init = f"self.bag = nn.EmbeddingBag(11, 3, include_last_offset={last})"
    path = compiled(tmp_path, inputs, init, f"return self.bag(flat, {offsets}) + x", batch)
    assert read_manifest(path).signature.independent_rows
    assert_refused(path, batch | {"cuts": np.array(bad)}, message)


def test_a_size_past_a_branch_is_refused(tmp_path):
    path = compiled(tmp_path, X, "pass", "return x + 1 if len(x) > 40 else x * 2", {"x": floats(40, 3)})
    assert_refused(path, {"x": floats(41, 3)}, "batch = 41. Expected at most 40")


def test_a_branch_whose_sides_agree_limits_nothing(tmp_path):
    forward = "return x + x if len(x) > 40 else x * 2"
    compiled(tmp_path, X, "pass", forward, {"x": floats(70, 3)}, axes={"batch": {"max": 50}})


def test_an_axis_with_one_size_is_fixed_only_if_the_model_needs_that(tmp_path):
    axes = {"batch": {"max": 1}}
    compiled(tmp_path / "free", X, "pass", "return x * 2", {"x": floats(6, 3)}, axes=axes)
    forward = "return x + 1 if len(x) == 1 else x * 2"
    path = compiled(tmp_path / "fixed", X, "pass", forward, {"x": floats(1, 3)}, axes=axes)
    assert_refused(path, {"x": floats(6, 3)}, r"Expected float32 \[1, 3\]")


def test_a_text_model_with_few_positions_needs_no_axes_or_data(tmp_path):
    init = "self.words, self.places, self.conv = nn.Embedding(3, 4), nn.Embedding(9, 4), nn.Conv1d(4, 5, 3)"
    forward = """
        h = self.conv((self.words(tokens) + self.places(torch.arange(tokens.shape[1]))).transpose(1, 2))
        return F.max_pool1d(h, h.size(2)).squeeze(2) / (tokens != 0).sum(1, keepdim=True)
    """
    batches = ({"tokens": ids(2, 2, length) + 1} for length in (3, 9))
    compiled(tmp_path, {"tokens": ["int64", "batch", "sequence"]}, init, forward, *batches)


def test_a_cache_that_grows_with_the_input_limits_nothing(tmp_path):
    forward = """
        if len(x) > self.filled:
            self.filled, self.angles = len(x), torch.arange(len(x)).cos()
        return x * self.angles[: len(x), None]
    """
    compiled(tmp_path, X, "self.filled, self.angles = 0, None", forward, {"x": floats(300, 3)})


def test_each_feature_of_one_input_and_a_one_hot_class_are_checked(tmp_path):
    inputs = {"features": ["int64", "batch", 2, "items"], "kind": ["int64", "batch"]}
    init = "self.bags = nn.ModuleList(nn.EmbeddingBag(rows, 3) for rows in (5, 50))"
    forward = "return sum(bag(features[:, i]) for i, bag in enumerate(self.bags)) + F.one_hot(kind, 3)"
    batch = {"features": np.array([[[0, 4, 1], [49, 5, 0]]]), "kind": np.array([2])}
    path = compiled(tmp_path, inputs, init, forward, batch)
    bad = np.array([[[0, 4, 1], [50, 5, 0]]])
    assert_refused(path, batch | {"features": bad}, r"features\[0, 1, 0\] is 50. Valid ids are 0 to 49")
    for kind in (-1, 3):
        assert_refused(path, batch | {"kind": np.array([kind])}, "negative or too large")


@pytest.mark.parametrize("layer", ["GRU", "LSTM"])
def test_a_recurrent_layer_survives_an_empty_input(tmp_path, layer):
    inputs, init = {"x": ["float32", "batch", "steps", 3]}, f"self.rnn = nn.{layer}(3, 5, batch_first=True)"
    path = compiled(tmp_path, inputs, init, "return self.rnn(x)[0]", {"x": floats(2, 7, 3)})
    with tensorsmith.load(path) as engine:
        assert engine.run({"x": floats(0, 7, 3)})["output"].shape == (0, 7, 5)
        with pytest.raises(tensorsmith.TensorsmithError, match=r"x \[2, 0, 3\]"):
            engine.run({"x": floats(2, 0, 3)})
