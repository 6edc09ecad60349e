import numpy as np
import onnx
import pytest

from tensorsmith.errors import ModelError
from tensorsmith.graph import files, inline_weights
from tests.onnx_files import normal, parse

TEXT = """g (bool c) => (float[300] y) {
    k = Constant <value = float[1] {0}> ()
    y = If(c) <then_branch = a () => (float[300] p) <float[1] inner = {0}> { p = Add(inner, k) },
               else_branch = b () => (float[300] q) { q = local.f(w) }> }
<domain: "local", opset_import: ["": 23]>
f (a) => (b) { k = Constant <value = float[1] {0}> () b = Add(a, k) }"""

PLACES = {
    "initializer": lambda model: model.graph.initializer[0],
    "attribute": lambda model: model.graph.node[0].attribute[0].t,
    "branch": lambda model: model.graph.node[1].attribute[0].g.initializer[0],
    "function": lambda model: model.functions[0].node[0].attribute[0].t,
}


@pytest.mark.parametrize("place", PLACES)
@pytest.mark.parametrize(
    ("location", "message"),
    [
        ("../w.bin", "outside the model's folder"),
        ("sub/../../w.bin", "outside the model's folder"),
        ("{folder}/w.bin", "outside the model's folder"),
        ("gone.bin", "gone.bin is missing"),
        ("short.bin", "short.bin is cut short"),
    ],
)
def test_bad_data_files_are_named_wherever_the_tensor_is(tmp_path, place, location, message):
    (tmp_path / "model").mkdir()
    (tmp_path / "w.bin").write_bytes(bytes(1200))
    (tmp_path / "model/short.bin").write_bytes(bytes(1199))
    model = parse(TEXT, domains=', "local": 1', w=normal(300))
    tensor = PLACES[place](model)
    tensor.CopyFrom(onnx.TensorProto(name=tensor.name, data_type=1, dims=[300], data_location=1))
    tensor.external_data.add(key="location", value=location.format(folder=tmp_path))
    (tmp_path / "model/m.onnx").write_bytes(model.SerializeToString())
    with pytest.raises(ModelError, match=message):
        files.load(tmp_path / "model/m.onnx")


def large_model():
    text = "g (float[n] x) => (float[n] y) { y = Identity(x) }"
    return parse(text, first=normal(700, 401), small=normal(3), last=normal(300_001))


def test_inline_weights_are_found_without_being_read(tmp_path):
    (tmp_path / "m.onnx").write_bytes(large_model().SerializeToString())
    assert inline_weights.parse(tmp_path / "m.onnx").ByteSize() < 1000
    loaded = files.load(tmp_path / "m.onnx").graph.initializers
    for tensor in large_model().graph.initializer:
        np.testing.assert_array_equal(
            loaded[tensor.name].const_value.numpy(), onnx.numpy_helper.to_array(tensor)
        )


@pytest.mark.parametrize("content", [b"", b"version https://git-lfs", bytes(99), b"PK\x03\x04", "cut"])
def test_a_file_that_is_no_model(tmp_path, content):
    (tmp_path / "m.onnx").write_bytes(
        large_model().SerializeToString()[:-999] if content == "cut" else content
    )
    with pytest.raises(ModelError, match="not an ONNX model, or is cut short"):
        files.load(tmp_path / "m.onnx")


def test_sparse_weights_are_refused(tmp_path):
    model = parse(TEXT, domains=', "local": 1')
    model.graph.sparse_initializer.add().values.name = "w"
    (tmp_path / "m.onnx").write_bytes(model.SerializeToString())
    with pytest.raises(ModelError, match="'w' is a sparse tensor"):
        files.load(tmp_path / "m.onnx")
