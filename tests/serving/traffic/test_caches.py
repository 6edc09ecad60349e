import asyncio
import json
import time

import numpy as np
import pytest

import tensorsmith
from tensorsmith.artifact.manifest import read_manifest
from tensorsmith.errors import InputError, RecipeError
from tensorsmith.serving import watching
from tensorsmith.serving.calls import Call
from tensorsmith.serving.inference.reading import Reader
from tensorsmith.serving.traffic.repeats import remembering
from tests.redis_servers import run_redis
from tests.servers import serve, until
from tests.towers import tower_batch, tower_logits, tower_weights, write_tower
from tests.traffic import MODEL, ask, on_loop, save_head, send, without

BATCH = tower_batch(3)
LOOKUPS = "tensorsmith_cache_lookups_total"


@pytest.fixture(scope="module")
def tower(tmp_path_factory, private_cache):
    folder = tmp_path_factory.mktemp("cached")
    return tensorsmith.compile(write_tower(folder, feature_version="v2", adapters=True), folder / "artifact")


@pytest.fixture
def cold(tmp_path, monkeypatch):
    monkeypatch.setattr(watching, "PERIOD", 0.01)
    (path := tmp_path / "cold.json").write_text('{"history": [0]}')
    return path


@pytest.fixture(params=["local", pytest.param("redis", marks=pytest.mark.redis)])
def cached(request, tower, cold):
    cache = {"features": True, "results": {"ttl": "5m"}, "cold_start": cold}
    if request.param == "local":
        with serve(tower, {"cache": cache}) as client:
            yield client
    else:
        with (
            run_redis() as redis,
            serve(tower, {"cache": cache | {"url": redis.url, "timeout": 20}}) as client,
        ):
            yield client


def with_history(history):
    return tower_logits(BATCH | {"history": np.array([history] * 3)})


def test_features_fill_in_what_a_request_leaves_out(cached, cold):
    written = {"user": 7, "scene": "feed", "inputs": {"history": [5, 6]}, "time": time.time() - 100}
    assert cached.post(f"{MODEL}/features", written).status == 200
    told = ask(cached, without(BATCH, "history"), user="7", scene="feed", feature_version="v2")
    np.testing.assert_allclose(told.logits, with_history([5, 6]), atol=1e-5)
    assert told.notes == {"features": "history", "cache": "miss"}
    assert 100 <= cached.metric("tensorsmith_feature_age_seconds_sum") < 160
    np.testing.assert_allclose(
        ask(cached, BATCH, user=7, scene="feed").logits, tower_logits(BATCH), atol=1e-5
    )

    for others in ({"user": 7}, {"user": "7:feed"}, {}):
        told = ask(cached, without(BATCH, "history"), **others)
        np.testing.assert_allclose(told.logits, with_history([0]), atol=1e-5)
        assert (told.notes["cold_start"], told.notes["fallback"]) == ("history", "features")
    cold.write_text('{"history": [1, 2]}')
    until(lambda: np.allclose(ask(cached, without(BATCH, "history")).logits, with_history([1, 2]), atol=1e-5))

    assert "'dense', which is neither" in send(cached, without(BATCH, "dense"), user=7).json()["error"]
    for reply in (
        send(cached, BATCH, feature_version="v1"),
        cached.post(f"{MODEL}/features", written | {"feature_version": "v1"}),
    ):
        assert reply.status == 400 and "built for 'v2'" in reply.json()["error"]
    assert cached.post(f"{MODEL}/features", written | {"inputs": {"history": [70]}}).status == 400


def test_a_hit_is_the_answer_that_the_engine_would_give(cached, tmp_path):
    first, second = (ask(cached, BATCH, user=1) for _ in range(2))
    assert (first.notes["cache"], second.notes["cache"]) == ("miss", "hit")
    assert np.array_equal(first.logits, second.logits)
    assert ask(cached, BATCH | {"dense": BATCH["dense"] + 1}, user=1).notes["cache"] == "miss"
    for rank in (2, 3):
        weights = save_head(tmp_path / str(rank), rank)
        on_loop(cached, cached.service.releases.load_adapter("head", tmp_path / str(rank)))
        for outcome in ("miss", "hit"):
            told = ask(cached, BATCH, user=1, adapter="head")
            assert told.notes["cache"] == outcome
            np.testing.assert_allclose(told.logits, tower_logits(BATCH, weights), atol=1e-5)
    on_loop(cached, cached.service.releases.unload_adapter("head"))
    assert send(cached, BATCH, user=1, adapter="head").status == 400

    recipe = write_tower(tmp_path / "next", tower_weights(1), adapters=True)
    on_loop(cached, cached.service.releases.replace(tensorsmith.compile(recipe, tmp_path / "out")))
    np.testing.assert_allclose(
        ask(cached, BATCH, user=1).logits, tower_logits(BATCH, tower_weights(1)), atol=1e-5
    )


def test_a_repeated_body_gets_a_call_and_a_deadline_of_its_own(tower):
    read = remembering(Reader(read_manifest(tower)).read)
    body = b'{"inputs": [], "parameters": {"user": 7, "timeout": 2000000}}'
    read(body, None, 10.0, 40.0)[0].version = "pinned"
    assert read(body, None, 100.0, 130.0)[0] == Call({}, 102.0, user="7")
    assert read(body, None, 100.0, 101.0)[0].deadline == 101.0
    assert read(b'{"inputs": []}', None, 100.0, 130.0)[0] == Call({}, 130.0)


def test_a_body_is_parsed_once_whatever_its_id(tower):
    reader, parsed = Reader(read_manifest(tower)), []
    read = remembering(lambda *given: parsed.append(1) or reader.read(*given))
    entry = {"name": "user", "datatype": "INT64", "shape": [2], "parameters": {"binary_data_size": 16}}
    inputs, tail = b'"inputs": [%b]' % json.dumps(entry).encode() + b" " * 600, b'"id":"12345678" '

    def outcome(read, text):
        try:
            call = read(text + tail, b"%d" % len(text), 0.0, 9.0)[0]
        except InputError as error:
            return str(error)
        return call.id, call.user, call.inputs["user"].tobytes()

    for form in (b'{"id":"%b",' + inputs + b"}", b"{" + inputs + b',"id": "%b"}'):
        for id in ("a", "", "x" * 256):
            assert outcome(read, form % id.encode()) == (id, None, tail)
    assert len(parsed) == 2
    for odd in (
        b'"id":"a","id":"b"',
        b'"id":"a","\\u0069d":null',
        b'"id":"a\\"b"',
        '"id":"é"'.encode(),
        b'"id":"%b"' % (b"x" * 257),
        b'"id":"a",,',
        b'"parameters":{"id":"a"},"parameters":{"user":"id"}',
        b'"parameters":{"user":{"id":"a"}}',
        b'"parameters":{}',
    ):
        for text in (b"{%b,%b}" % (odd, inputs), b"{%b,%b}" % (inputs, odd)):
            assert outcome(read, text) == outcome(reader.read, text)


def test_a_broken_adapter_without_a_router_falls_back_to_the_base_model(tower, tmp_path, caplog):
    save_head(tmp_path / "overflowing", 2, scale=1e25)
    with serve(tower, {"circuit_breaker": True}) as client:
        on_loop(client, client.service.releases.load_adapter("head", tmp_path / "overflowing"))
        told = ask(client, BATCH, adapter="head")
    np.testing.assert_allclose(told.logits, tower_logits(BATCH), atol=1e-5)
    assert told.notes == {"fallback": "adapter", "adapter": ""}
    assert "adapter failed" in caplog.messages


def test_identical_requests_in_flight_are_computed_once_even_if_the_first_leaves(cached):
    async def crowd(batch, leaving):
        tasks = [
            asyncio.create_task(cached.service.infer(Call(batch, cached.loop.time() + 60))) for _ in range(9)
        ]
        await asyncio.sleep(0)
        for task in tasks[:leaving]:
            task.cancel()
        return await asyncio.gather(*tasks[leaving:])

    answers = on_loop(cached, crowd(BATCH, 0))
    assert [each.parameters["cache"] for each in answers] == ["miss"] + ["shared"] * 8
    assert cached.metric("tensorsmith_batch_rows_sum") == 3
    for answer in on_loop(cached, crowd(other := tower_batch(2), 1)):
        np.testing.assert_allclose(answer.outputs["logits"], tower_logits(other), atol=1e-5)
    assert cached.metric("tensorsmith_batch_rows_sum") in (3 + 2, 3 + 2 + 2)


@pytest.mark.redis
def test_servers_share_a_store_whose_failure_costs_only_hits(tower, cold):
    with run_redis() as redis:
        cache = {
            "url": redis.url,
            "timeout": "300ms",
            "features": True,
            "results": {"ttl": 60},
            "cold_start": cold,
        }
        config = {"cache": cache, "circuit_breaker": {"recovery_timeout": "10ms", "min_requests": 1}}
        with serve(tower, config) as one, serve(tower, config) as two:
            ask(one, BATCH)
            (key,) = until(redis.client.keys)
            redis.client.expire(key, 5)
            until(lambda: ask(two, BATCH).notes["cache"] == "hit")
            assert redis.client.ttl(key) > 50
            redis.client.set(key, redis.client.get(key)[:-1] + b"!")
            np.testing.assert_allclose(ask(two, BATCH).logits, tower_logits(BATCH), atol=1e-5)

            for user, history in (("ann", [3]), ("bob", [999])):
                redis.client.set(
                    f"tensorsmith:tower:features:{user}::v2", json.dumps({"inputs": {"history": history}})
                )
            lacking = without(BATCH, "history")
            until(lambda: np.allclose(ask(one, lacking, user="ann").logits, with_history([3]), atol=1e-5))
            until(lambda: ask(one, lacking, user="bob") and one.metric(LOOKUPS, outcome="invalid"))
            in_ms = {"inputs": {"history": [3]}, "time": time.time() * 1000}
            redis.client.set("tensorsmith:tower:features:cat::v2", json.dumps(in_ms))
            assert ask(one, lacking, user="cat").notes["cold_start"] == "history"

            with redis.frozen():
                np.testing.assert_allclose(ask(one, BATCH).logits, tower_logits(BATCH), atol=1e-5)
            redis.kill()
            for _ in range(20):
                assert ask(one, lacking, user="ann").notes["cold_start"] == "history"
            assert one.metric("tensorsmith_breaker_open", kind="store") == 1
            assert one.post(f"{MODEL}/features", {"user": "ann", "inputs": {}}).status == 503
            assert send(one, without(BATCH, "dense"), user="ann").status == 503
            redis.start()
            until(lambda: ask(one, BATCH).notes["cache"] == "hit")


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("cache:\n  results: {tll: 5m}", r":2: unknown key 'tll' in cache.results. Did you mean 'ttl'"),
        ("cache: {results: {ttl: soon}}", "not a time"),
        (
            "cache: {url: 'http://user:secret@127.0.0.1', results: true}",
            "not the address of a Redis(?!.*secret)",
        ),
        ("\ncache: {cold_start: nowhere.json}", ":2: .*nowhere.json cannot be read"),
        ("canary: {artifact: x, percent: 101}", "at most 100"),
        ("canary: {artifact: x, percent: 1, scenes: []}", "all or none"),
        ("workers:\n- {target: cpu, max_rows: 3}\n- {target: onnx}", ":3: .*not built for target 'onnx'"),
        ("workers:\n- {target: cpu, rows: 3}", r":2: unknown key 'rows' in workers\[0\]"),
        (
            "workers:\n- {target: cpu, min_rows: 2}\n- {target: cpu, min_rows: 9, scenes: a}",
            ":3: .*never reached",
        ),
        ("cache: {url: 'redis://127.0.0.1:1'}", "turns on no level"),
        ("cache:\n  results: true\n  timeout: 5ms", ":3: cache.timeout is for a store"),
        ("cache: {url: 'redis://127.0.0.1:1'}\nexploration: {memory: 1MiB}", ":2: .*maxmemory"),
        ("circuit_breaker: {min_requests: 100}", "above the window of 20"),
        ("canary: {artifact: x, percent: 1, tolerance: 0.1}", "tolerance is for a shadow"),
        ("exploration: {bandit: false, seed: 1}", "seed is for the bandit"),
        ("cache: {results: {memory: 256}}", "results.memory is 256 bytes"),
        ("exploration: {heads: [nobody]}", "no adapter 'nobody'"),
    ],
)
def test_a_bad_configuration_is_refused_by_line(tower, text, cause):
    with pytest.raises(RecipeError, match=cause), serve(tower, text):
        pass
