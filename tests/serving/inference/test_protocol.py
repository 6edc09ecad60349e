"""The Open Inference Protocol, through Triton's own client and through requests that no client would make."""

import gzip
import json
import re
import unicodedata
import zlib
from concurrent.futures import ThreadPoolExecutor
from urllib.parse import quote

import numpy as np
import pytest
import tritonclient.http as triton
from tritonclient.utils import InferenceServerException, np_to_triton_dtype

import tensorsmith
from tests.infer_requests import INFER, body_of, output_of, save_tower_adapter
from tests.onnx_files import parse
from tests.servers import serve
from tests.towers import tower_batch, tower_logits, write_recipe, write_tower

LENGTH = "Inference-Header-Content-Length"
ECHO = "écho 2"
DTYPES = {"bool": "bool", "float16": "float16", "float32": "float", "float64": "double"} | {
    f"{sign}int{bits}": f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)
}


@pytest.fixture(scope="module")
def tower(tmp_path_factory):
    folder = tmp_path_factory.mktemp("served")
    merged = save_tower_adapter(folder / "legal")
    artifact = tensorsmith.compile(write_tower(folder, adapters={"lora": {"legal": "legal"}}), folder / "out")
    with serve(artifact, {"limits": {"body": "1MiB", "rows": 500}}) as client:
        client.merged = merged
        yield client


@pytest.fixture(scope="module")
def echo(tmp_path_factory):
    """It gives back an input of each type."""
    folder = tmp_path_factory.mktemp("echo")
    sides = [", ".join(f"{kind}[batch, 2] {side}_{name}" for name, kind in DTYPES.items()) for side in "xy"]
    nodes = "\n".join(f"y_{name} = Identity(x_{name})" for name in DTYPES)
    recipe = write_recipe(folder, parse(f"echo ({sides[0]}) => ({sides[1]}) {{ {nodes} }}"), name=ECHO)
    with serve(tensorsmith.compile(recipe, folder / "out")) as client:
        client.path = f"/v2/models/{quote(ECHO)}/infer"
        yield client


def extremes(rows=1):
    limits = {name: (np.finfo if "float" in name else np.iinfo)(name) for name in DTYPES if name != "bool"}
    batch = {f"x_{name}": np.array([[each.min, each.max]] * rows, name) for name, each in limits.items()}
    return batch | {"x_bool": np.array([[True, False]] * rows)}


def infer(client, batch, *, model="tower", binary=True, **options):
    inputs = [
        triton.InferInput(name, list(a.shape), np_to_triton_dtype(a.dtype)) for name, a in batch.items()
    ]
    for each in inputs:
        # Triton's client has no JSON for FP16.
        each.set_data_from_numpy(batch[each.name()], binary or each.datatype() == "FP16")
    with triton.InferenceServerClient(client.address) as own:
        return own.infer(model, inputs, **options)


def test_health_and_metadata(tower):
    version = tower.service.release().version
    with triton.InferenceServerClient(tower.address) as client:
        assert client.is_server_live() and client.is_server_ready()
        assert client.is_model_ready("tower") and client.is_model_ready("tower", version)
        assert not client.is_model_ready("other") and not client.is_model_ready("tower", "1")
        assert "binary_tensor_data" in client.get_server_metadata()["extensions"]
        metadata = client.get_model_metadata("tower")
        assert metadata == client.get_model_metadata("tower", version)
        with pytest.raises(InferenceServerException, match="unknown model 'other'"):
            client.get_model_metadata("other")
    assert metadata["versions"] == [version]
    assert metadata["inputs"][1] == {"name": "history", "datatype": "INT64", "shape": [-1, -1]}
    assert metadata["outputs"] == [{"name": "logits", "datatype": "FP32", "shape": [-1, 3]}]


@pytest.mark.parametrize("rows", [0, 7])
@pytest.mark.parametrize("packing", [None, "gzip", "deflate"])
@pytest.mark.parametrize("binary", [False, True])
def test_answers_equal_the_source(tower, binary, packing, rows):
    batch, version = tower_batch(rows, 3), tower.service.release().version
    result = infer(
        tower,
        batch,
        binary=binary,
        model_version=version,
        outputs=[triton.InferRequestedOutput("logits", binary)],
        request_id="ré null",
        request_compression_algorithm=packing,
        response_compression_algorithm=packing,
    )
    np.testing.assert_allclose(result.as_numpy("logits"), tower_logits(batch), atol=1e-5, strict=True)
    reply = result.get_response()
    assert (reply["id"], reply["model_name"], reply["model_version"]) == ("ré null", "tower", version)
    assert ("data" in reply["outputs"][0]) != binary


@pytest.mark.parametrize("binary", [False, True])
def test_every_type_comes_back_as_it_went(echo, binary):
    batch = extremes(3)
    outputs = [triton.InferRequestedOutput(f"y_{name}", binary) for name in reversed(DTYPES)]
    result = infer(echo, batch, model=ECHO, binary=binary, outputs=outputs)
    assert [each["name"] for each in result.get_response()["outputs"]] == [each.name() for each in outputs]
    for name in DTYPES:
        np.testing.assert_array_equal(result.as_numpy(f"y_{name}"), batch[f"x_{name}"], strict=True)


def test_nested_data_a_decomposed_name_and_a_long_reply(echo):
    body = body_of(extremes(2), outputs=[{"name": "y_float16"}])
    for each in body["inputs"]:
        each["data"] = [each["data"][:2], each["data"][2:]]
    path = f"/v2/models/{quote(unicodedata.normalize('NFD', ECHO))}/infer"
    assert output_of(echo.post(path, body)).tolist() == [[-65504, 65504]] * 2
    batch = {name: a.repeat(33_000, 0) for name, a in extremes().items()}
    batch["x_int32"] = np.arange(66_000, dtype=np.int32).reshape(-1, 2)
    result = infer(echo, batch, model=ECHO, outputs=[triton.InferRequestedOutput("y_int32", False)])
    np.testing.assert_array_equal(result.as_numpy("y_int32"), batch["x_int32"])


@pytest.mark.parametrize(
    ("name", "value"),
    [
        *(("int64", value) for value in (1.5, 1.0, True, 2**63, -(2**63) - 1, 10**30, "1", None, [1], {})),
        *(("uint8", value) for value in (-1, 256)),
        *(("float32", value) for value in (1e39, False, "1", None)),
        ("float16", 65520),
        *(("bool", value) for value in (1, "true", None)),
    ],
)
def test_no_value_is_changed_to_fit(echo, name, value):
    body = body_of(extremes())
    next(each for each in body["inputs"] if each["name"] == f"x_{name}")["data"][1] = value
    reply = echo.post(echo.path, body)
    assert reply.status == 400
    assert f"x_{name}[0, 1] is" in reply.json()["error"]


def test_what_json_cannot_carry_goes_in_binary_or_not_at_all(echo):
    batch = extremes() | {"x_float32": np.array([[np.nan, -np.inf]], np.float32)}
    np.testing.assert_array_equal(infer(echo, batch, model=ECHO).as_numpy("y_float32"), batch["x_float32"])
    with pytest.raises(InferenceServerException, match=r"422.*'y_float32' holds NaN"):
        infer(echo, batch, model=ECHO, outputs=[triton.InferRequestedOutput("y_float32", False)])
    with pytest.raises(InferenceServerException, match=r"400.*other than 0 and 1"):
        infer(echo, batch | {"x_bool": np.array([[1, 2]], np.uint8).view(bool)}, model=ECHO)


def test_concurrent_requests_get_their_own_answers_and_bad_ones_fail_alone(tower):
    def ask(number):
        batch, adapter = tower_batch(1 + number % 3, seed=number), "legal" if number % 2 else None
        if number % 5 == 0:
            batch["user"][0] = 50
        reply = tower.post(INFER, body_of(batch, parameters={"adapter": adapter}))
        if number % 5 == 0:
            assert reply.status == 400 and "user[0] is 50" in reply.json()["error"]
        else:
            np.testing.assert_allclose(
                output_of(reply), tower_logits(batch, adapter and tower.merged), atol=1e-5
            )

    with ThreadPoolExecutor(12) as pool:
        list(pool.map(ask, range(48)))


def test_parameters_reach_the_call_and_the_answers_reach_the_reply(tower, monkeypatch):
    calls, real = [], tower.service.infer

    async def marked(call):
        calls.append((call, call.deadline - tower.loop.time()))
        answer = await real(call)
        answer.parameters, answer.id = {"cached": True}, "given"
        return answer

    monkeypatch.setattr(tower.service, "infer", marked)
    labels = {"user": 7, "scene": "feed", "region": "eu"}
    reply = infer(tower, tower_batch(1), parameters=labels, timeout=9_000_000).get_response()
    infer(tower, tower_batch(1), timeout=10**12)
    (call, left), (_, capped) = calls
    assert (call.user, call.scene, call.region) == ("7", "feed", "eu")
    assert 0 < left < 9.01 < capped < 30.01
    assert (reply["parameters"], reply["id"]) == ({"cached": True}, "given")


def changed(**fields):
    body = body_of(tower_batch(2))
    body["inputs"][1] |= fields
    return body


GOOD = changed()
BAD = {
    "empty": (b"", "not valid JSON"),
    "cut short": (b'{"inputs": [', "not valid JSON"),
    "not UTF-8": (b'{"id": "\xff"}', "not valid JSON"),
    "a lone surrogate": (rb'{"id": "\ud800"}', "not valid JSON"),
    "NaN": (changed(data=[float("nan")] * 8), "not valid JSON"),
    "deep": (b'{"inputs":' + b"[" * 100_000 + b"]" * 100_000 + b"}", "not valid JSON"),
    "less deep": (b'{"inputs":' + b"[" * 900 + b"]" * 900 + b"}", "an input is"),
    "a list": ([], "not an object"),
    "no inputs": ({}, "missing input 'user'"),
    "one missing": ({"inputs": GOOD["inputs"][:2]}, "missing input 'dense'"),
    "twice": ({"inputs": GOOD["inputs"] * 2}, "'user' is given twice"),
    "inputs by name": ({"inputs": {"user": [1]}}, "Expected a list"),
    "unknown input": (changed(name="x" * 9000), "unknown input"),
    "a list for a name": (changed(name=["history"]), "an input is"),
    "another type": (changed(datatype="FP32"), "Expected INT64"),
    "bytes": (changed(datatype="BYTES"), "Expected INT64"),
    "another rank": (changed(shape=[8]), "has shape [8]"),
    "other rows": (changed(shape=[4, 2]), "where batch is 2"),
    "negative": (changed(shape=[-2, -4]), "has shape"),
    "a float size": (changed(shape=[2.0, 4]), "has shape"),
    "true for a size": (changed(shape=[True, 8]), "has shape"),
    "a huge empty shape": (changed(shape=[0, 10**18], data=[]), "multiply to more"),
    "a huge shape": (changed(shape=[2**40, 2**40]), "multiply to more"),
    "too few values": (changed(shape=[10**5, 10**5]), "has 8 values"),
    "ragged": (changed(data=[[1, 2, 3], [4, 5, 6, 7, 8]]), "not nested as"),
    "true for an id": (changed(data=[True] * 8), "history[0, 0] is True"),
    "text for data": (changed(data="12345678"), "Expected a list"),
    "no data": (changed(data=None), "Expected a list"),
    "both forms": (changed(parameters={"binary_data_size": 64}), "either data or"),
    "shared memory": (changed(parameters={"shared_memory_region": "r"}), "not supported"),
    "a sequence": (GOOD | {"parameters": {"sequence_id": 3}}, "'sequence_id' in parameters is not supported"),
    "a stray key": (GOOD | {"adapter": "legal"}, "not supported"),
    "unknown adapter": (GOOD | {"parameters": {"adapter": "other"}}, "'other'"),
    "a long user": (GOOD | {"parameters": {"user": "u" * 257}}, "at most 256"),
    "true for a user": (GOOD | {"parameters": {"user": True}}, "parameters.user"),
    "negative timeout": (GOOD | {"parameters": {"timeout": -1}}, "microseconds"),
    "a number for an id": (GOOD | {"id": 4}, "id is 4"),
    "unknown output": (GOOD | {"outputs": [{"name": "y"}]}, "The model gives logits"),
    "an output twice": (GOOD | {"outputs": [{"name": "logits"}] * 2}, "twice"),
    "classes": (
        GOOD | {"outputs": [{"name": "logits", "parameters": {"classification": 2}}]},
        "not supported",
    ),
}


@pytest.mark.parametrize("case", BAD)
def test_a_bad_request_is_told_why(tower, case):
    body, cause = BAD[case]
    assert tower.post(INFER, GOOD).status == 200
    reply = tower.post(INFER, body)
    assert reply.status == 400
    assert cause in reply.json()["error"] and len(reply.body) < 1000


@pytest.mark.parametrize(
    ("size", "sent", "length", "cause"),
    [
        (64, 63, "{}", "63 bytes are left"),
        (64, 65, "{}", "1 bytes that no input takes"),
        (56, 56, "{}", "takes 64 bytes"),
        (-64, 64, "{}", "takes 64 bytes"),
        (64.0, 64, "{}", "takes 64 bytes"),
        (64, 0, None, "is missing"),
        (64, 64, "10", "not valid JSON"),
        *((64, 64, length, "Give the length") for length in ("0", "-1", "x", "", "99999", "9" * 5000)),
    ],
    ids=lambda value: str(value)[:20],
)
def test_binary_lengths_that_lie(tower, size, sent, length, cause):
    body = changed(parameters={"binary_data_size": size})
    del body["inputs"][1]["data"]
    text = json.dumps(body).encode()
    reply = tower.post(
        INFER, text + bytes(sent), {} if length is None else {LENGTH: length.format(len(text))}
    )
    assert reply.status == 400 and cause in reply.json()["error"]


def test_other_statuses(tower):
    text = json.dumps(GOOD).encode()
    for status, cause, reply in (
        (404, "unknown model", tower.post("/v2/models/%ff%0a/infer", GOOD)),
        (404, "no version", tower.post("/v2/models/tower/versions/1/infer", GOOD)),
        (404, "no such route", tower.post("/v2/repository/models/tower/load")),
        (405, "Use POST", tower.get(INFER)),
        (413, "limits.rows", tower.post(INFER, body_of(tower_batch(501)))),
        (413, "limits.body", tower.post(INFER, bytes(3 << 20))),
        (413, "limits.body", tower.post(INFER, iter([bytes(1 << 19)] * 3))),
        (413, "limits.body", tower.post(INFER, gzip.compress(bytes(3 << 20)), {"Content-Encoding": "gzip"})),
        (400, "cut short", tower.post(INFER, gzip.compress(text)[:-9], {"Content-Encoding": "gzip"})),
        (400, "more follows", tower.post(INFER, zlib.compress(text) * 2, {"Content-Encoding": "deflate"})),
        (400, "not valid gzip", tower.post(INFER, text, {"Content-Encoding": "gzip"})),
        (415, "gzip, deflate", tower.post(INFER, text, {"Content-Encoding": "br"})),
        (503, "deadline", tower.post(INFER, GOOD | {"parameters": {"timeout": 1}})),
    ):
        assert (reply.status, bool(re.search(cause, reply.json()["error"]))) == (status, True), reply.body
    assert tower.get(INFER).headers["Allow"] == "POST"
    assert tower.metric("tensorsmith_requests_total", route="unknown", status="405") == 2
    assert (tower.service.gate.inside, tower.service.gate.held) == (0, 0)
