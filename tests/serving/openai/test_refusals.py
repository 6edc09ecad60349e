"""What is not honoured is refused by name, before any byte is streamed."""

import openai
import pytest
from openai.types import completion_create_params
from openai.types.chat import completion_create_params as chat_create_params

from tensorsmith.runtime.decoding.chat import ChatTemplate
from tensorsmith.runtime.decoding.tokenizer import Tokenizer
from tensorsmith.runtime.engine import decoder_of
from tests.servers import serve

TEXT, CHAT = "/v1/completions", "/v1/chat/completions"
GOOD = {
    TEXT: {"model": "tiny", "prompt": "a", "max_tokens": 2},
    CHAT: {"model": "tiny", "messages": [{"role": "user", "content": "a"}], "max_tokens": 2},
}
EITHER = {
    "frequency_penalty": [0.5, False, "0"],
    "presence_penalty": [-1],
    "logit_bias": [{"5": 1}, []],
    "repetition_penalty": [1.1, True],
    "temprature": [1, None],
    "temperature": [True, "1", -0.1, [1]],
    "top_p": [0, 1.5],
    "top_k": [-2, 1.5],
    "n": [0, True, 1.5, 129],
    "seed": [True, "1", 2**70, [1]],
    "max_tokens": [-1, True, "2"],
    "stop": ["", [1], 5, {}, ["a"] * 257],
    "ignore_eos": [1],
    "prompt_lookup": [1],
    "user": [5],
    "model": [None, 5],
    "stream": [1, "true"],
    "stream_options": [5],
}
ONLY = {
    TEXT: {
        "best_of": [2],
        "suffix": ["a"],
        "logprobs": [True, -1, 21],
        "prompt": [
            None,
            "",
            [],
            [[]],
            5,
            {},
            [True],
            [1.0],
            [-1],
            [331],
            [1, "a"],
            ["a", 1],
            [[[1]]],
            [1] * 161,
        ],
    },
    CHAT: {
        "tools": [[{"type": "function"}]],
        "tool_choice": ["required"],
        "response_format": [{"type": "json_object"}],
        "logprobs": [1],
        "top_logprobs": [2],
        "max_completion_tokens": [0],
        "chat_template_kwargs": [[], {"messages": []}, {"self": 1}, {"tools": [{}]}],
        "messages": [None, [], "a", [{"role": "user", "content": "\x01" * 300}]],
    },
}


def refusal(server, path, status=400, **changes):
    reply = server.post(path, GOOD[path] | {"stream": True} | changes)
    assert (reply.status, reply.headers["content-type"]) == (status, "application/json"), (
        changes,
        reply.body,
    )
    assert reply.json()["error"]["type"] == "invalid_request_error"
    return reply.json()["error"]


@pytest.mark.parametrize("path", GOOD)
def test_bad_values(server, path):
    for name, values in (EITHER | ONLY[path]).items():
        for value in values:
            assert refusal(server, path, **{name: value})["param"] == name, value
    assert refusal(server, path, stream=False, stream_options={})["param"] == "stream_options"
    assert refusal(server, path, stream_options={"other": 1})["param"] == "stream_options.other"


def test_values_that_conflict(server):
    assert refusal(server, TEXT, echo=True, logprobs=0)["param"] == "echo"
    assert refusal(server, CHAT, max_completion_tokens=3)["param"] == "max_tokens"
    alone = refusal(server, TEXT, stream_options={"continuous_usage_stats": True})
    assert alone["param"] == "stream_options.continuous_usage_stats"


def test_only_a_prompt_that_is_too_long_has_the_code_for_it(server):
    for size in (161, 257, 70_000):
        assert refusal(server, TEXT, prompt="\x01" * size)["code"] == "context_length_exceeded"
    messages = [{"role": "user", "content": "\x01" * 300}]
    error = refusal(server, CHAT, messages=messages)
    assert error["code"] == "context_length_exceeded" and "prompt is too long" in error["message"]
    assert refusal(server, TEXT, prompt=[331])["code"] is None


@pytest.mark.parametrize(
    ("message", "name"),
    [
        (5, ""),
        ({"content": "a"}, ".role"),
        ({"role": "tool", "content": "a"}, ".role"),
        ({"role": "user", "content": None}, ".content"),
        ({"role": "user", "content": [{"image_url": {}, "type": "image_url"}]}, ".content[0].type"),
        ({"role": "assistant", "content": "a", "tool_calls": [{}]}, ".tool_calls"),
    ],
)
def test_bad_messages(server, message, name):
    error = refusal(server, CHAT, messages=[message])
    assert error["param"] == f"messages[0]{name}" and error["param"] in error["message"]


@pytest.mark.parametrize(("path", "module"), [(TEXT, completion_create_params), (CHAT, chat_create_params)])
def test_every_parameter_of_the_package_may_be_null_or_neutral(server, path, module):
    nulls = dict.fromkeys(module.CompletionCreateParamsBase.__annotations__)
    neutral = {"frequency_penalty": 0.0, "presence_penalty": 0, "logit_bias": {}, "stop": [], "top_k": -1}
    assert server.post(path, nulls | neutral | GOOD[path]).status == 200


def test_bodies_that_are_no_object_or_no_unicode(server):
    for body in (b"", b"[]", b'{"model": "tiny", "prompt": "\\ud800"}', b'{"model": "\xff"}', b'{"n": NaN}'):
        reply = server.post(TEXT, body)
        assert reply.status == 400 and "JSON" in reply.json()["error"]["message"]


def test_limits_and_a_huge_prompt_that_is_never_tokenized(server, monkeypatch):
    assert "limits.rows" in refusal(server, TEXT, 413, prompt=["a"] * 7, n=2)["message"]
    assert "limits.tokens" in refusal(server, TEXT, 413, prompt=["a"] * 7, max_tokens=150)["message"]
    assert "limits.tokens" in refusal(server, CHAT, 413, n=12, max_tokens=150)["message"]
    usage = server.post(CHAT, GOOD[CHAT] | {"n": 12, "max_tokens": None, "ignore_eos": True}).json()["usage"]
    assert 1000 - 12 < usage["total_tokens"] <= 1000
    monkeypatch.delattr(Tokenizer, "encode")
    for size, status in ((70_000, 400), (300_000, 413)):
        assert "characters" in refusal(server, TEXT, status, prompt="a" * size)["message"]
        messages = [{"role": "user", "content": "a" * size}]
        assert "characters" in refusal(server, CHAT, status, messages=messages)["message"]


def test_a_templates_own_errors(server, monkeypatch):
    source = b"{{ raise_exception('no users') if messages[0].role == 'user' else 1 / 0 }}"
    monkeypatch.setattr(decoder_of(server.service.release().engine), "_chat", ChatTemplate(source, {}))
    assert "no users" in refusal(server, CHAT)["message"]
    assert "ZeroDivision" in refusal(server, CHAT, messages=[{"role": "system", "content": ""}])["message"]


def test_the_key_is_needed(client):
    with pytest.raises(openai.AuthenticationError) as refused:
        client.with_options(api_key="wrong").models.list()
    assert refused.value.code == "invalid_api_key"


def test_an_artifact_that_is_no_decoder_says_so(compiled_tower):
    with serve(compiled_tower / "artifact") as server:
        assert all("not a decoder" in refusal(server, path)["message"] for path in GOOD)
        reply = server.get("/v1/models")
        assert reply.status == 404 and "not a decoder" in reply.json()["error"]["message"]
