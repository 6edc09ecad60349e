"""The Python backend against a stand-in for Triton's module. `test_in_triton.py` has the real server."""

import json
import sys
from contextlib import ExitStack
from queue import SimpleQueue
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from google.protobuf import json_format

from tensorsmith.errors import InputError
from tensorsmith.runtime.engine import Engine
from tensorsmith.serving.shipping.python_backend import TritonPythonModel, texts
from tensorsmith.serving.shipping.python_backend.sampling import read_sampling
from tensorsmith.serving.shipping.shipment import ship
from tests.serving.shipping import models
from tests.serving.shipping.configs import read_config
from tests.towers import tower_batch, tower_logits

OUTPUTS = ["logits", "text_output", "token_ids", "finish_reason"]


class Tensor:
    def __init__(self, name, array):
        self.name, self.as_numpy, self.to_dlpack = lambda: name, lambda: array, lambda: array

    @classmethod
    def from_dlpack(cls, name, array):
        return cls(name, array)


class TritonError(SimpleNamespace):
    INVALID_ARG, INTERNAL, CANCELLED = "invalid", "internal", "cancelled"

    def __init__(self, message, code):
        super().__init__(message=message, code=code)


class Request:
    """It is its own sender."""

    def __init__(self, tensors, cancelled=False, outputs=OUTPUTS, **parameters):
        self.requested_output_names = lambda: outputs
        self.inputs = lambda: [Tensor(name, np.asarray(array)) for name, array in tensors.items()]
        self.parameters, self.is_cancelled = lambda: json.dumps(parameters), lambda: cancelled
        self.get_response_sender = lambda: self
        self._sent = SimpleQueue()

    def send(self, response, last):
        self._sent.put((response, last))

    def responses(self):
        response, last = self._sent.get(timeout=60)
        return [response] if last else [response, *self.responses()]


@pytest.fixture
def start(tmp_path, monkeypatch):
    api = SimpleNamespace(
        Tensor=Tensor,
        TritonError=TritonError,
        InferenceResponse=lambda tensors=(), error=None: (
            error or {each.name(): each.as_numpy() for each in tensors}
        ),
        TRITONSERVER_RESPONSE_COMPLETE_FINAL=1,
    )
    monkeypatch.setitem(sys.modules, "triton_python_backend_utils", api)

    def run(artifact, parameter="threads", gpu=None, **options):
        folder = tmp_path / "models" / ship(artifact, tmp_path / "models", backend="python", **options).model
        config = read_config(folder)
        config.parameters[parameter].string_value = "1"
        content = json_format.MessageToDict(config, preserving_proto_field_name=True)
        model = TritonPythonModel()
        model.initialize(
            {
                "model_repository": str(folder),
                "model_version": "1",
                "model_config": json.dumps({"max_batch_size": 0} | content),
                "model_instance_kind": "GPU" if gpu else "CPU",
                "model_instance_device_id": gpu or "0",
            }
        )
        stack.callback(model.finalize)
        return model

    with ExitStack() as stack:
        yield run


def wrapped(batch, **parameters):
    return Request({name: array[None] for name, array in batch.items()}, **parameters)


def test_requests_are_joined_and_a_bad_one_fails_alone(tmp_path, start, monkeypatch):
    model, rows, run = start(models.compile_adapted_tower(tmp_path / "source"), wrap=True), [], Engine.run
    monkeypatch.setattr(Engine, "run", lambda *given: rows.append(len(given[1]["user"])) or run(*given))
    good = [(tower_batch(2), None), (tower_batch(1, items=7), None), (tower_batch(3, seed=2), "legal")]
    requests = [wrapped(batch, **({"adapter": name} if name else {})) for batch, name in good]
    model.execute(requests)
    assert rows == [5, 1]
    bad = {
        "Valid ids are 0 to 49": wrapped(tower_batch(1) | {"user": np.array([-1])}),
        "'medical'": wrapped(tower_batch(1), adapter="medical"),
        "'adaptor' is not honoured": wrapped(tower_batch(1), adaptor="legal"),
        "is a string": wrapped(tower_batch(1), adapter=3),
        "where batch is 2": wrapped(tower_batch(1) | {"user": np.array([1, 2])}),
        "axis of size 1": Request({name: np.stack([array] * 2) for name, array in tower_batch(1).items()}),
    }
    responses = model.execute([*bad.values(), *requests])
    for words, error in zip(bad, responses, strict=False):
        assert error.code == "invalid" and words in error.message
    for (batch, name), found in zip(good, responses[len(bad) :], strict=True):
        expected = tower_logits(batch, models.legal_weights() if name else None)
        np.testing.assert_allclose(found["logits"], expected[None], atol=1e-4)


def test_requests_that_triton_cannot_batch_are_answered_later(compiled_tower, start):
    model, batches = start(compiled_tower / "artifact"), [tower_batch(n % 3, seed=n) for n in range(20)]
    requests = list(map(Request, batches))
    assert [model.execute([each]) for each in requests] == [None] * 20
    for batch, request in zip(batches, requests, strict=True):
        np.testing.assert_allclose(request.responses()[0]["logits"], tower_logits(batch), atol=1e-5)


def test_a_config_that_cannot_be_honoured_fails_the_load(compiled_tower, start):
    with pytest.raises(InputError, match="unknown parameter 'treads'"):
        start(compiled_tower / "artifact", parameter="treads")
    with pytest.raises(InputError, match="on GPU 1"):
        start(compiled_tower / "artifact", gpu="1")


def test_a_decoder_generates_streams_and_is_cancelled(compiled_decoder, start, monkeypatch):
    source, artifact = compiled_decoder
    model, prompt = start(artifact), [1, 40, 41, 77]
    monkeypatch.setattr(texts, "SECONDS_BETWEEN_LOOKS", -1)
    given = {"input_ids": prompt, "return_token_ids": [True], "return_finish_reason": [True]}
    greedy = {"temperature": 0, "max_tokens": 6}
    requests = whole, streamed, cancelled, both, garbled = (
        Request(given, id="7", **greedy),
        Request(given | {"stream": [True]}, **greedy),
        Request(given, cancelled=True, **greedy),
        Request(given | {"text_input": [b"a"]}),
        Request({"text_input": [b"\xff"]}),
    )
    model.execute([*requests, picky := Request(given, outputs=["token_ids"], **greedy)])
    assert list(picky.responses()[0]) == ["token_ids"]
    expected = source.generate(torch.tensor([prompt]), max_new_tokens=6, do_sample=False)[0, 4:].tolist()
    (found,), pieces = whole.responses(), streamed.responses()
    assert found["token_ids"].tolist() == [each["token_ids"].item() for each in pieces] == expected
    assert b"".join(each["text_output"][0] for each in pieces) == found["text_output"][0]
    assert [each["finish_reason"][0] for each in pieces] == [b"None"] * 5 + [b"length"]
    assert [each.responses()[0].code for each in (cancelled, both, garbled)] == [
        "cancelled",
        "invalid",
        "invalid",
    ]


def test_sampling_parameters_are_vllms():
    assert read_sampling({}, None) == {"max_new_tokens": 16, "temperature": 1.0}
    packed = '{"temperature": "0.5", "top_k": -1, "ignore_eos": "True", "stop": ["1"], "lora_name": "7", "seed": null}'
    assert read_sampling({"max_tokens": 3, "temperature": 2}, packed) == {
        "max_new_tokens": 3,
        "temperature": 0.5,
        "ignore_eos": True,
        "stop": ["1"],
        "adapter": "7",
    }
    for wrong in (
        "[]",
        "{",
        '{"n": 2}',
        '{"max_tokens": 0}',
        '{"adapter": ["a"]}',
        '{"adapter": "a", "lora_name": "b"}',
    ):
        with pytest.raises(InputError):
            read_sampling({}, wrong)
