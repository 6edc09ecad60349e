"""Models that take only some of the inputs that their signature allows."""

import numpy as np

import tensorsmith
from tests.infer_requests import body_of, output_of
from tests.onnx_files import normal, parse
from tests.servers import serve
from tests.towers import write_recipe


def test_a_model_that_refuses_synthetic_inputs_starts_cold(tmp_path, caplog):
    graph = "g (int64[batch] x) => (float[batch, 3] logits) { id = Sub(x, first) logits = Gather(t, id) }"
    np.savez(tmp_path / "data.npz", x=np.arange(1000, 1010))
    model = parse(graph, t=normal(10, 3), first=np.array(1000))
    recipe = write_recipe(tmp_path, model, name="m", data={"validation": "data.npz"})
    with serve(tensorsmith.compile(recipe, tmp_path / "artifact")) as client:
        reply = client.post("/v2/models/m/infer", body_of({"x": np.array([1004])}))
    np.testing.assert_allclose(output_of(reply), normal(10, 3)[[4]], rtol=1e-6)
    assert "no warm-up" in caplog.messages


def test_a_request_that_fails_inside_the_graph_is_the_clients_mistake(tmp_path):
    graph = """g (float[batch, n] x) => (float[batch, m] logits) {
        y = Reshape(x, pairs) logits = ReduceSum<keepdims = 0>(y, last)
    }"""
    weights = {"pairs": np.array([0, -1, 2]), "last": np.array([2])}
    axes = {"n": {"min": 2, "opt": 4, "max": 8}}
    recipe = write_recipe(tmp_path, parse(graph, **weights), name="m", axes=axes)
    with serve(tensorsmith.compile(recipe, tmp_path / "artifact")) as client:
        reply = client.post("/v2/models/m/infer", body_of({"x": normal(1, 3)}))
    assert reply.status == 400 and "cannot take this request" in reply.json()["error"]
