"""Shipped models in the real Triton server, on loopback, called by NVIDIA's own clients."""

import json
import os
import runpy
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from http.client import HTTPConnection
from pathlib import Path
from queue import SimpleQueue

import numpy as np
import pytest

import tensorsmith
from benchmarks.serving.triton import LOOPBACK, serve_artifact, serve_repository
from tensorsmith.artifact.manifest import read_manifest
from tensorsmith.serving.shipping.shipment import ship
from tests.onnx_files import normal
from tests.serving.shipping import models
from tests.tiered_towers import large_weights, skewed_batch, write_tiered
from tests.towers import GRAPH, tower_batch, tower_logits, tower_weights

pytestmark = pytest.mark.skipif(
    not os.environ.get("TEST_TRITON"),
    reason="it needs the Triton server: `make test-triton` installs and runs it",
)

RANKER = Path(__file__).parents[3] / "recipes/ranker"
ONE_THREAD = 'parameters { key: "threads" value { string_value: "1" } }\n'
PROMPT = "The river ran past é"
TELLS_ITS_COUNTERS = """
import json, pathlib

class TritonPythonModel(TritonPythonModel):
    def finalize(self):
        pathlib.Path(__file__).with_name("counters.json").write_text(json.dumps(self._answerer._engine.stats()))
        super().finalize()
"""


@pytest.fixture(scope="module")
def ranker(tmp_path_factory, private_cache):
    return tensorsmith.compile(RANKER / "recipe.yaml", tmp_path_factory.mktemp("ranker") / "artifact")


@pytest.fixture(scope="module")
def triton(tmp_path_factory, ranker, compiled_decoder):
    folder = tmp_path_factory.mktemp("triton")
    repository = folder / "models"
    ship(ranker, repository)
    ship(ranker, repository, name="wrapped", wrap=True)
    ship(compiled_decoder[1], repository)
    ship(models.compile_adapted_tower(folder / "adapted"), repository, name="adapted")
    ship(
        tensorsmith.compile(write_tiered(folder / "tiered"), folder / "tiered/out"), repository, name="tiered"
    )
    for name in ("DENSE", "CENTRED", "TOTAL", "PAIR"):
        artifact = models.compile_graph(folder / name, getattr(models, name))
        ship(artifact, repository, name=name.lower(), backend="python")
    for config in repository.glob("*/config.pbtxt"):
        config.write_text(config.read_text() + ONE_THREAD)
    with serve_repository(repository) as server:
        yield server
    assert server.process.returncode == 0


def inputs_of(protocol, batch):
    from tritonclient.utils import np_to_triton_dtype

    arrays = {name: np.asarray(array) for name, array in batch.items()}
    return [
        protocol.InferInput(name, list(array.shape), np_to_triton_dtype(array.dtype)).set_data_from_numpy(
            array
        )
        for name, array in arrays.items()
    ]


def infer(triton, model, batch, output, **parameters):
    """The output, or the error's status and message."""
    from tritonclient import grpc

    with grpc.InferenceServerClient(f"{LOOPBACK}:{triton.grpc_port}") as client:
        try:
            return client.infer(model, inputs_of(grpc, batch), parameters=parameters).as_numpy(output)
        except grpc.InferenceServerException as error:
            return f"{error.status()} {error.message()}"


def post(triton, path, content):
    with closing(HTTPConnection(LOOPBACK, triton.port, timeout=60)) as connection:
        connection.request("POST", f"/v2/models/{path}", json.dumps(content))
        response = connection.getresponse()
        return response.status, response.read().decode()


def held_out(ranker, rows):
    batch = dict(np.load(RANKER / "generated/held_out.npz"))
    return read_manifest(ranker).signature.take_rows(batch, rows)


def test_the_ranker_agrees_with_pytorch_over_http(ranker):
    import torch
    from safetensors.torch import load_file
    from tritonclient import http

    source = runpy.run_path(str(RANKER / "model.py"))["build"]().eval()
    source.load_state_dict(load_file(RANKER / "generated/weights.safetensors"))
    batch = held_out(ranker, range(500))
    with serve_artifact(ranker) as triton, http.InferenceServerClient(f"{LOOPBACK}:{triton.port}") as client:
        found = client.infer("ranker", inputs_of(http, batch)).as_numpy("output")
        with pytest.raises(http.InferenceServerException, match=r"\[400\].*Valid ids are 0 to 670"):
            client.infer("ranker", inputs_of(http, batch | {"user": batch["user"] + 671}))
    expected = source(**{name: torch.from_numpy(array) for name, array in batch.items()}).detach().numpy()
    assert np.corrcoef(found, expected)[0, 1] > 0.998


@pytest.mark.parametrize("model", ["ranker", "wrapped"])
def test_concurrent_bags_keep_their_answers_and_bad_ones_fail_alone(triton, ranker, model):
    batches = [held_out(ranker, range(3 * n, 3 * n + n % 4)) for n in range(200)]
    for n in range(1, 200, 12):
        batches[n]["genre_offsets" if n % 8 == 1 else "film"] += 9066
    sent = [
        {name: array[None] if model == "wrapped" else array for name, array in each.items()}
        for each in batches
    ]
    with ThreadPoolExecutor(32) as threads:
        answers = list(threads.map(lambda batch: infer(triton, model, batch, "output"), sent))
    with tensorsmith.load(ranker) as engine:
        for n, (batch, found) in enumerate(zip(batches, answers, strict=True)):
            if n % 12 == 1:
                assert "INVALID_ARGUMENT" in found
            else:
                np.testing.assert_allclose(found.ravel(), engine.run(batch)["output"], atol=1e-5)


def test_an_adapter_is_picked_by_a_parameter(triton):
    batch = tower_batch(3)
    for parameters, weights in (({}, None), ({"adapter": "legal"}, models.legal_weights())):
        found = infer(triton, "adapted", batch, "logits", **parameters)
        np.testing.assert_allclose(found, tower_logits(batch, weights), atol=1e-4)
    assert "INVALID_ARGUMENT" in infer(triton, "adapted", batch, "logits", adapter='a "b" \\ é')


def test_tables_are_read_from_their_files(triton):
    batch = skewed_batch(40)
    np.testing.assert_allclose(
        infer(triton, "tiered", batch, "logits"), tower_logits(batch, large_weights()), atol=1e-4
    )


def test_batched_rows_rows_that_mix_and_scalars(triton):
    def check(rows):
        x = normal(rows, 5)
        y = x @ models.WEIGHT
        np.testing.assert_allclose(infer(triton, "dense", {"x": x}, "y"), np.tanh(y), atol=1e-5)
        np.testing.assert_allclose(infer(triton, "centred", {"x": x}, "y"), y - y.mean(0), atol=1e-5)
        total = infer(triton, "total", {"x": x, "scale": np.float32([3])}, "y")
        np.testing.assert_allclose(total, [3 * y.sum()], atol=1e-3)

    with ThreadPoolExecutor(16) as threads:
        list(threads.map(check, range(1, 33)))


def test_a_request_gets_only_the_outputs_that_it_names(triton):
    from tritonclient import grpc

    x, results = normal(3, 5), SimpleQueue()
    with grpc.InferenceServerClient(f"{LOOPBACK}:{triton.grpc_port}") as client:
        options = {"outputs": [grpc.InferRequestedOutput("y")], "client_timeout": 60}
        found = client.infer("pair", inputs_of(grpc, {"x": x}), **options)
        assert found.as_numpy("m") is None
        np.testing.assert_allclose(found.as_numpy("y"), (x @ models.WEIGHT).sum(1), atol=1e-5)
        client.start_stream(lambda result, error: results.put(error or result))
        inputs = inputs_of(grpc, {"input_ids": [5, 6], "return_token_ids": [True]})
        client.async_stream_infer("tiny", inputs, outputs=[grpc.InferRequestedOutput("token_ids")])
        assert [each.name for each in results.get(timeout=60).get_response().outputs] == ["token_ids"]


def test_a_decoder_writes_what_pytorch_does(triton, compiled_decoder):
    import torch

    from tests.decoders import make_tokenizer

    tokenizer = make_tokenizer()
    prompt = tokenizer(PROMPT).input_ids
    tokens = compiled_decoder[0].generate(torch.tensor([prompt]), max_new_tokens=12, do_sample=False)[
        0, len(prompt) :
    ]
    text = tokenizer.decode(tokens, skip_special_tokens=True)
    request = {
        "text_input": PROMPT,
        "return_token_ids": True,
        "parameters": {"temperature": 0, "max_tokens": 12},
    }
    with ThreadPoolExecutor(8) as threads:
        for status, body in threads.map(lambda _: post(triton, "tiny/generate", request), range(8)):
            assert status == 200, body
            assert (json.loads(body)["token_ids"], json.loads(body)["text_output"]) == (
                tokens.tolist(),
                PROMPT + text,
            )
    body = post(triton, "tiny/generate_stream", request | {"stream": True})[1]
    events = [json.loads(line.removeprefix("data: ")) for line in body.split("\n\n") if line]
    assert len(events) == 12 and "".join(each["text_output"] for each in events) == text


def test_a_decoder_samples_and_refuses(triton):
    def generate(**parameters):
        return post(triton, "tiny/generate", {"text_input": PROMPT, "parameters": parameters})

    first, again, other = (generate(temperature=0.9, top_p=0.95, seed=seed) for seed in (1, 1, 2))
    assert first[0] == 200 and first == again != other
    # As in Triton's own examples.
    status, body = post(
        triton, "tiny/generate", {"id": "42", "text_input": "a", "parameters": {"stream": False}}
    )
    assert (status, json.loads(body).get("id")) == (200, "42")
    for wrong in ({"best_of": 2}, {"temperature": -1}, {"lora_name": "legal"}):
        assert generate(**wrong)[0] == 400
    status, body = post(triton, "tiny/generate", {"text_input": "river " * 400})
    assert status == 400 and "Shorten it" in body


def test_cancelled_requests_stop_generating_and_free_their_blocks(compiled_decoder, tmp_path):
    from tritonclient import grpc

    version = Path(ship(compiled_decoder[1], tmp_path / "models").path)
    with (version / "model.py").open("a") as model:
        model.write(TELLS_ITS_COUNTERS)
    results, batch = SimpleQueue(), {"text_input": np.array([b"The"], object), "stream": [True]}
    with serve_repository(tmp_path / "models") as triton:
        with grpc.InferenceServerClient(f"{LOOPBACK}:{triton.grpc_port}") as client:
            client.start_stream(lambda result, error: results.put(error))
            for _ in range(60):
                parameters = {"max_tokens": 150, "ignore_eos": True}
                client.async_stream_infer("tiny", inputs_of(grpc, batch), parameters=parameters)
            assert results.get(timeout=60) is None
            client.stop_stream(cancel_requests=True)
        # It needs the whole pool, and so ends after the others.
        assert post(triton, "tiny/generate", {"input_ids": [5] * 155})[0] == 200
    counters = json.loads((version / "counters.json").read_text())
    assert counters["cancellations"] and counters["generated_tokens"] < 30 * 150
    assert counters["blocks_in_use"] == 0


def test_a_running_server_takes_the_next_version_and_drops_no_request(tmp_path):
    versions = [tower_weights(seed) for seed in (0, 1)]
    first, second = (models.compile_graph(tmp_path / str(n), GRAPH, each) for n, each in enumerate(versions))
    batch, deadline = tower_batch(2), time.monotonic() + 120
    old, new = (tower_logits(batch, each) for each in versions)
    ship(first, tmp_path / "models")
    with serve_repository(
        tmp_path / "models", ["--model-control-mode=poll", "--repository-poll-secs=1"]
    ) as triton:
        ship(second, tmp_path / "models")
        while "successfully unloaded 'tower' version 1" not in triton.log.read_text():
            found = infer(triton, "tower", batch, "logits")
            assert time.monotonic() < deadline and any(
                np.allclose(found, each, atol=1e-5) for each in (old, new)
            )
        np.testing.assert_allclose(infer(triton, "tower", batch, "logits"), new, atol=1e-5)
        assert triton.log.read_text().count("loading: tower") == 2


@pytest.mark.mpi
def test_a_split_starts_its_ranks(tmp_path):
    artifact = models.compile_graph(tmp_path, GRAPH, tower_weights(), passes={"split": {"tables": 2}})
    with serve_artifact(artifact) as triton:
        found = infer(triton, "tower", tower_batch(5), "logits")
    np.testing.assert_allclose(found, tower_logits(tower_batch(5)), atol=1e-5)


def test_triton_accepts_a_config_for_its_own_backend(tmp_path):
    """This build has only Python's. The server checks a config before it looks for its backend."""
    ship(models.compile_graph(tmp_path / "source", models.SCORE), tmp_path / "models")
    with pytest.raises(RuntimeError, match="unable to find backend library for backend 'onnxruntime'"):
        serve_repository(tmp_path / "models").__enter__()


def test_a_backend_that_would_garble_arrays_does_not_load(compiled_tower, tmp_path):
    ship(compiled_tower / "artifact", tmp_path / "models")
    with pytest.raises(RuntimeError, match="garbles the arrays of NumPy 2"):
        serve_repository(tmp_path / "models", numpy_1=False).__enter__()
