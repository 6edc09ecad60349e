"""Requests in flight: clients that leave or stall, deadlines, failures, swaps, replicas and splits."""

import asyncio
import json
import shutil
import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import openai
import pytest

import tensorsmith
from tensorsmith.errors import RunError
from tensorsmith.runtime.decoding import pump
from tensorsmith.runtime.decoding.stepper import PagedStepper
from tests.decoders import save_decoder
from tests.servers import serve, until
from tests.serving.shipping.models import rewrite

pytestmark = pytest.mark.filterwarnings("ignore:deprecated:DeprecationWarning")

TEXT = "/v1/completions"
LONG = {"model": "tiny", "prompt": [7] * 100, "max_tokens": 50, "temperature": 0, "ignore_eos": True}
"""The pool holds one at a time."""


class Steps:
    """The pump runs a step only when it is allowed to."""

    def __init__(self):
        self.allowed, self.error = threading.Semaphore(0), None

    def allow(self, count=10_000):
        self.allowed.release(count)


@pytest.fixture
def steps(monkeypatch):
    steps, run = Steps(), PagedStepper.run

    def held(self, chunks):
        if threading.current_thread().name == "tensorsmith pump":
            assert steps.allowed.acquire(timeout=30)
            if steps.error:
                raise steps.error
        return run(self, chunks)

    monkeypatch.setattr(PagedStepper, "run", held)
    monkeypatch.setattr(pump, "GATHER_SECONDS", 0)
    yield steps
    steps.allow()


def stats(server):
    return server.service.release().engine.stats()


def send(server, body, connection=None):
    content, connection = json.dumps(body).encode(), connection or server.connect()
    head = f"POST {TEXT} HTTP/1.0\r\nAuthorization: Bearer secret\r\nContent-Length: {len(content)}\r\n\r\n"
    connection.sendall(head.encode() + content)
    return connection


def events(connection):
    with connection, connection.makefile("rb") as lines:
        return [json.loads(line[6:]) for line in lines if line.startswith(b"data: {")]


@pytest.mark.parametrize("stream", [False, True])
def test_clients_that_leave_running_or_queued_free_their_blocks(server, steps, stream):
    before = stats(server)
    connections = [send(server, LONG | {"prompt": [8 + n] * 100, "stream": stream}) for n in range(3)]
    until(lambda: stats(server)["waiting"] == 2 and stats(server)["blocks_in_use"])
    for connection in connections:
        connection.close()
    until(lambda: server.service.gate.inside == 0)
    steps.allow(1)
    until(lambda: stats(server)["cancellations"] == before["cancellations"] + 3)
    after = stats(server)
    assert (after["blocks_in_use"], after["running"], after["waiting"]) == (0, 0, 0)
    assert after["generated_tokens"] == before["generated_tokens"] + 1


def test_many_requests_share_steps_and_a_few_threads(server, steps):
    before = stats(server)
    threads, timed = threading.active_count(), server.metric("tensorsmith_first_token_seconds_count")
    connections = [send(server, LONG | {"prompt": [n], "max_tokens": 4, "stream": True}) for n in range(100)]
    until(lambda: stats(server)["waiting"] + stats(server)["running"] == 100)
    assert threading.active_count() <= threads + 6
    steps.allow()
    assert {events(each)[-1]["choices"][0]["finish_reason"] for each in connections} == {"length"}
    assert stats(server)["steps"] - before["steps"] < 40
    assert server.metric("tensorsmith_first_token_seconds_count") == timed + 100


def test_tokens_that_leave_together_share_events_only_among_other_requests(server, steps, monkeypatch):
    monkeypatch.setattr(pump, "GATHER_SECONDS", 0.5)
    monkeypatch.setattr(pump, "SECONDS_A_FOLLOWER", 0.5)
    body = LONG | {"prompt": [9], "max_tokens": 60, "logprobs": 0, "stream": True, "return_token_ids": True}
    connections = [send(server, body) for _ in range(2)]
    until(lambda: stats(server)["waiting"] + stats(server)["running"] == 2)
    steps.allow()
    crowded = min(([each["choices"][0] for each in events(one)] for one in connections), key=len)
    until(lambda: server.service.gate.inside == 0)
    alone = [each["choices"][0] for each in events(send(server, body))]
    assert [max(len(each["token_ids"]) for each in one) for one in (alone, crowded)] == [1, 16]

    def whole(choices):
        offsets = [offset for each in choices for offset in each["logprobs"]["text_offset"]]
        return "".join(each["text"] for each in choices), offsets, choices[-1]["finish_reason"]

    assert whole(crowded) == whole(alone) and len(whole(alone)[1]) == 60


def test_the_deadline_ends_running_streamed_and_queued_requests(adapted, steps):
    with (
        serve(adapted[1], {"limits": {"generation_timeout": "1s"}}) as server,
        ThreadPoolExecutor(2) as threads,
    ):
        short = LONG | {"prompt": [1] * 40}
        streamed, whole = send(server, short | {"stream": True}), threads.submit(server.post, TEXT, short)
        until(lambda: stats(server)["waiting"] + stats(server)["running"] == 2)
        queued = threads.submit(server.post, TEXT, LONG | {"prompt": [2] * 150, "stream": True})
        steps.allow(3)
        *chunks, last = events(streamed)
        assert chunks and "deadline" in last["error"]["message"]
        assert (whole.result().status, queued.result().status) == (504, 503)
        steps.allow(1)
        until(lambda: stats(server)["blocks_in_use"] == 0)


@pytest.mark.parametrize("error", [RunError("the card fell out"), ZeroDivisionError("a secret")])
def test_a_failure_in_mid_stream_is_an_error_event(server, client, steps, error):
    steps.allow(1)
    options = {"model": "tiny", "messages": [{"role": "user", "content": "a"}], "temperature": 0}
    with client.chat.completions.create(stream=True, extra_body={"ignore_eos": True}, **options) as chunks:
        assert next(chunks).choices[0].delta.role == "assistant"
        steps.error = error
        steps.allow()
        with pytest.raises(openai.APIError, match=r"the card fell out|internal error \(ZeroDivisionError"):
            list(chunks)
    assert server.post(TEXT, LONG).status == 500
    steps.error = None
    assert server.post(TEXT, LONG).status == 200 and stats(server)["blocks_in_use"] == 0


def test_a_reader_that_stalls_holds_nobody_up_and_loses_nothing(adapted):
    with serve(adapted[1]) as server:
        server.server._port.socket.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 4096)
        body = LONG | {"prompt": [7], "n": 12, "max_tokens": 100, "logprobs": 20, "stream": True}
        stalled, before = send(server, body), stats(server)["generated_tokens"]
        until(lambda: stats(server)["generated_tokens"] == before + 1200)
        assert server.post(TEXT, LONG).status == 200
        assert (
            0 < max(each.transport.get_write_buffer_size() for each in server.server._connections()) < 200_000
        )
        assert sum(len(each["choices"][0]["logprobs"]["tokens"]) for each in events(stalled)) == 1200


def test_a_swap_waits_for_the_last_token_and_replicas_share_the_choices(adapted, engine, steps):
    (done,) = engine.generate([7] * 9, 50, ignore_eos=True)
    with serve(adapted[1], replicas=2, threads=2) as server:
        old = server.service.release()
        connection = send(server, LONG | {"prompt": [7] * 9, "n": 2, "stream": True})
        until(lambda: [each["running"] for each in stats(server)["by_replica"]] == [1, 1])
        asyncio.run_coroutine_threadsafe(server.service.releases.replace(), server.loop).result(60)
        steps.allow()
        choices = [each["choices"][0] for each in events(connection)]
        assert ["".join(each["text"] for each in choices if each["index"] == n) for n in (0, 1)] == [
            done.text
        ] * 2
        until(lambda: all(each._executor is None for each in old.engine._replicas))


def stripped(artifact, folder):
    def change(manifest):
        return replace(manifest, decoder=replace(manifest.decoder, text_files=[]))

    return rewrite(shutil.copytree(artifact, folder / "artifact"), change)


def split(_, folder):
    save_decoder(folder / "model", tokenizer=False)
    (folder / "recipe.yaml").write_text(
        "{name: tiny, model: {hf: model}, passes: {page_kv: {blocks: 20}, split: {pipeline: 2}}, "
        "axes: {sequence: {opt: 9, max: 20}}}"
    )
    return tensorsmith.compile(folder / "recipe.yaml", folder / "artifact")


@pytest.mark.parametrize(
    "make", [stripped, pytest.param(split, marks=[pytest.mark.mpi, pytest.mark.heavy, pytest.mark.slow])]
)
def test_a_model_without_a_tokenizer_takes_and_gives_ids(adapted, engine, tmp_path, make):
    prompts = [[n, 9] * n for n in range(1, 6)]
    expected = [each.token_ids for each in engine.generate(prompts, 12, ignore_eos=True)]
    with serve(make(adapted[1], tmp_path), threads=2) as server:
        body = LONG | {"prompt": prompts, "max_tokens": 12, "logprobs": 0}
        choices = server.post(TEXT, body).json()["choices"]
        assert [(each["text"], each["token_ids"]) for each in choices] == [("", ids) for ids in expected]
        assert choices[0]["logprobs"]["tokens"] == [f"token_id:{token}" for token in expected[0]]
        streamed = [[] for _ in prompts]
        for (choice,) in (each["choices"] for each in events(send(server, body | {"stream": True}))):
            streamed[choice["index"]] += choice["token_ids"]
        assert streamed == expected
        for name, value in {"prompt": "a", "stop": "a", "echo": True}.items():
            error = server.post(TEXT, LONG | {name: value}).json()["error"]
            assert error["param"] == name and "tokenizer" in error["message"]
        chat = {"model": "tiny", "messages": [{"role": "user", "content": "a"}]}
        assert "no chat template" in server.post("/v1/chat/completions", chat).json()["error"]["message"]
