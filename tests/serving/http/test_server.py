"""What all routes share: the key, shedding, deadlines, slow and absent clients, logs and the drain."""

import http.client
import json
import logging
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import numpy as np
import pytest

from tensorsmith.errors import InputError
from tensorsmith.serving.http.keys import VARIABLE, read_key
from tensorsmith.serving.logs import JsonLines
from tests.infer_requests import INFER, body_of, held_up, output_of
from tests.servers import serve, until
from tests.towers import tower_batch, tower_logits

BATCH = tower_batch(2)
BODY = body_of(BATCH)
TEXT = json.dumps(BODY).encode()
HEAD = f"POST {INFER} HTTP/1.1\r\nhost: x\r\ncontent-length: {len(TEXT)}\r\n\r\n".encode()


@pytest.fixture
def folder(compiled_tower):
    return compiled_tower / "artifact"


def check(reply):
    np.testing.assert_allclose(output_of(reply), tower_logits(BATCH), atol=1e-5)


def read_reply(line):
    with http.client.HTTPResponse(line) as response:
        response.begin()
        return response.status, json.loads(response.read())


def read_to_end(line):
    received = b""
    with suppress(ConnectionError):
        while piece := line.recv(1 << 16):
            received += piece
    return received


def test_everything_but_the_probes_needs_the_key(folder):
    with serve(folder, key="open sesame") as client:
        check(client.post(INFER, BODY, {"Authorization": "bearer open sesame"}))
        for wrong in ("", "Bearer", "Bearer open", "Bearer open sesame!", "Basic open sesame", "Bearer é"):
            reply = client.post(INFER, BODY, {"Authorization": wrong})
            assert (reply.status, reply.headers["WWW-Authenticate"]) == (401, "Bearer")
        closed = ("/v2", "/v2/models/tower", "/metrics", "/openapi.json")
        for path in (*closed, "/v2/health/live", "/v2/health/ready", "/v2/models/tower/ready"):
            assert client.get(path, {"Authorization": ""}).status == (401 if path in closed else 200)
            assert client.get(path).status == client.request("HEAD", path).status == 200
    assert read_key({}) is None
    with pytest.raises(InputError, match="is empty"):
        read_key({VARIABLE: " "})


def test_past_the_queue_the_refusal_is_immediate(folder):
    config = {"load_shedding": {"max_concurrent": 1, "queue_size": 1}}
    with serve(folder, config) as client, ThreadPoolExecutor(2) as pool:
        with held_up(client):
            taken = [pool.submit(client.post, INFER, BODY) for _ in range(2)]
            until(lambda: client.service.gate.waiting)
            reply = client.post(INFER, BODY)
            assert (reply.status, reply.headers["Retry-After"]) == (503, "1")
            assert client.get("/v2/health/ready").status == 200
            with client.connect() as line:
                line.sendall(HEAD + TEXT)
                assert read_reply(line)[0] == 503
                assert client.metric("tensorsmith_shed_total", reason="overload") == 2
                assert not any(each.cycle and each.cycle.body for each in client.server._connections())
        for each in taken:
            check(each.result())


def test_a_deadline_is_504_once_running_and_503_before(folder):
    with serve(folder) as client, held_up(client):
        assert client.post(INFER, BODY | {"parameters": {"timeout": 400_000}}).status == 504
        assert client.post(INFER, BODY | {"parameters": {"timeout": 20_000}}).status == 503


def test_a_client_that_leaves_gives_its_place_back(folder):
    with serve(folder) as client, held_up(client):
        with client.connect() as line:
            line.sendall(HEAD + TEXT)
            until(lambda: client.service.gate.inside)
        until(lambda: client.metric("tensorsmith_requests_total", route="infer", status="499"), 20)
        assert (client.service.gate.inside, client.service.gate.held) == (0, 0)


def test_slow_clients_take_no_place_and_are_dropped(folder):
    with serve(folder, {"limits": {"timeout": "0.5s", "idle": "0.5s"}}) as client:
        with client.connect() as silent, client.connect() as half_head, client.connect() as half_body:
            half_head.sendall(HEAD[:20])
            half_body.sendall(HEAD + TEXT[:20])
            time.sleep(0.05)
            assert client.service.gate.inside == 0
            assert read_reply(half_body)[0] == 408
            assert [read_to_end(line) for line in (silent, half_head, half_body)] == [b""] * 3
        assert client.service.gate.held == 0


def test_bodies_in_hand_are_bounded_together(folder):
    with serve(folder, {"limits": {"buffered": len(TEXT) + 9}}) as client, client.connect() as line:
        line.sendall(HEAD + TEXT[:20])
        until(lambda: client.service.gate.held)
        assert client.post(INFER, TEXT).status == 503
        line.sendall(TEXT[20:])
        assert read_reply(line)[0] == 200


def test_pipelining_broken_http_and_endless_headers(folder):
    with serve(folder) as client:
        with client.connect() as line:
            line.sendall((HEAD + TEXT) * 2 + b"GET /v2 HTTP/1.1\r\nconnection: close\r\n\r\n")
            assert read_to_end(line).count(b"HTTP/1.1 200") == 3
        with client.connect() as line:
            line.sendall(HEAD.replace(b"length: ", b"length: -"))
            status, content = read_reply(line)
            assert status == 400 and "not valid HTTP" in content["error"]
        with client.connect() as line:
            with pytest.raises(ConnectionError):
                line.sendall(b"GET /v2 HTTP/1.1\r\nx: ")
                for _ in range(1000):
                    line.sendall(b"x" * 65536)
            assert read_to_end(line).startswith(b"HTTP/1.1 431")


def test_a_length_may_have_any_number_of_leading_zeros(folder):
    with serve(folder) as client:
        check(client.post(INFER, TEXT, {"Content-Length": f"{len(TEXT):05000}"}))


def test_an_offer_of_http2_is_declined_and_its_request_answered(folder):
    offer = HEAD.replace(b"host: x", b"connection: Upgrade, HTTP2-Settings\r\nupgrade: h2c")
    with serve(folder) as client, client.connect() as line:
        for first, second in ((offer + TEXT, b""), (offer, TEXT)):
            line.sendall(first)
            time.sleep(0.02)
            line.sendall(second)
            status, content = read_reply(line)
            assert status == 200
            np.testing.assert_allclose(content["outputs"][0]["data"], tower_logits(BATCH).ravel(), atol=1e-5)
        line.sendall(b"CONNECT / HTTP/1.1\r\n\r\n")
        assert read_reply(line)[0] in (400, 405)


def test_logs_hold_nothing_of_a_request(folder, caplog):
    def fail(*arguments):
        raise ValueError("confidential")

    caplog.set_level(logging.INFO, "tensorsmith.serving")
    with serve(folder, {"logs": {"requests": True}}, key="confidential") as client:
        check(client.post(INFER, BODY | {"id": "confidential", "parameters": {"user": "confidential"}}))
        client.post("/v2/models/confidential/infer?confidential", BODY)
        client.service.release().engine.run = fail
        client.loop.call_soon_threadsafe(fail, "confidential")
        reply = client.post(INFER, BODY)
    assert reply.status == 500 and "ValueError" in reply.json()["error"]
    lines = [JsonLines().format(record) for record in caplog.records]
    assert [each["status"] for each in map(json.loads, lines) if "status" in each] == [200, 404, 500]
    assert "event loop fault" in "".join(lines)
    assert "confidential" not in "".join(lines) + reply.json()["error"]


def test_a_drain_finishes_what_it_has_and_takes_no_more(folder):
    with serve(folder, {"drain": {"delay": "0.5s"}}) as client, ThreadPoolExecutor(1) as pool:
        with held_up(client):
            running = pool.submit(client.post, INFER, BODY)
            until(lambda: client.service.gate.inside)
            client.loop.call_soon_threadsafe(client.server.stop)
            until(lambda: client.get("/v2/health/ready").status == 503)
            until(lambda: client.post(INFER, {}).status == 503)
            assert client.get("/v2/health/live").status == 200
            assert client.metric("tensorsmith_shed_total", reason="draining") == 1
        check(running.result())
        assert running.result().headers["Connection"] == "close"
        until(lambda: not client.loop.is_running())


def test_work_is_taken_during_the_delay_and_cut_off_after_the_timeout(folder):
    with serve(folder, {"drain": {"delay": "60s"}}) as client:
        client.loop.call_soon_threadsafe(client.server.stop)
        until(lambda: client.get("/v2/models/tower/ready").status == 503)
        check(client.post(INFER, BODY))
    with serve(folder, {"drain": {"timeout": "0.05s"}}) as client, held_up(client), client.connect() as line:
        line.sendall(HEAD + TEXT)
        until(lambda: client.service.gate.inside)
        client.loop.call_soon_threadsafe(client.server.stop)
        assert read_reply(line)[0] == 503
