import json

import numpy as np
import pytest

import tensorsmith
from tensorsmith.errors import RecipeError
from tensorsmith.serving import watching
from tensorsmith.serving.traffic.canary import bucket
from tensorsmith.serving.traffic.stores import LocalStore, StoreDownError
from tests.onnx_files import parse
from tests.servers import serve, until
from tests.towers import GRAPH, read_json, tower_batch, tower_logits, tower_weights, write_recipe, write_tower
from tests.traffic import MODEL, ask, send, without

BATCH = tower_batch(3) | {"user": np.array([0, 1, 2])}
NEXT = tower_weights(1) | {"users": tower_weights(1)["users"][:40]}
OPEN = "tensorsmith_breaker_open"


@pytest.fixture(scope="module")
def canary(tmp_path_factory, private_cache):
    folder = tmp_path_factory.mktemp("canary")
    return tensorsmith.compile(write_tower(folder, NEXT, name="next"), folder / "artifact")


def on_canary(client, canary, users=range(60), **parameters):
    version, found = read_json(canary / "manifest.json")["id"], set()
    for user in users:
        told = ask(client, BATCH, user=user, **parameters)
        weights = NEXT if told.version == version else None
        np.testing.assert_allclose(told.logits, tower_logits(BATCH, weights), atol=1e-5)
        found |= {user} if weights else set()
    return found


def test_buckets_are_even_and_the_same_everywhere():
    shares = np.histogram([bucket(str(user)) for user in range(20_000)], 10, (0, 100))[0] / 20_000
    assert abs(shares - 0.1).max() < 0.01
    # printf '\0ann' | sha256sum
    assert bucket("ann") == 0x5C1FD9322071 * 100 / 2**48


def test_raising_the_percentage_only_adds_users(artifact, canary, tmp_path, monkeypatch):
    monkeypatch.setattr(watching, "PERIOD", 0.01)

    def configure(**section):
        (tmp_path / "new").write_text(json.dumps({"admin": {"folder": "."}, **section}, default=str))
        return (tmp_path / "new").replace(tmp_path / "serve.yaml")

    def wait_for(percent):
        until(lambda: client.metric("tensorsmith_canary_percent") == percent)

    section = {"artifact": canary, "percent": "20%", "scenes": "feed", "regions": ["eu", "us"]}
    with serve(artifact, configure(), key="k") as client:
        configure(canary=section), wait_for(20)
        few = on_canary(client, canary, scene="feed", region="eu")
        for elsewhere in ({"scene": "shop", "region": "eu"}, {"scene": "feed"}):
            assert not on_canary(client, canary, few, **elsewhere)
        configure(canary=section | {"percent": 60}), wait_for(60)
        more = on_canary(client, canary, scene="feed", region="us")
        assert set() < few < more and 25 < len(more) < 47
        version = client.service.releases.canary.version
        assert client.metric("tensorsmith_requests_total", version=version) == len(few) + len(more)
        assert client.post("/v2/repository/models/tower/canary", {"percent": 20}).status == 200
        assert on_canary(client, canary, more, scene="feed", region="eu") == few
        configure(), wait_for(0)
        assert not on_canary(client, canary, few, scene="feed", region="eu")


def test_a_shadow_is_compared_and_never_returned(artifact, canary):
    config = {"canary": {"artifact": canary, "shadow": True}, "circuit_breaker": {"recovery_timeout": "1h"}}
    with serve(artifact, config) as client:
        assert not on_canary(client, canary, range(5))
        until(lambda: client.metric("tensorsmith_shadow_requests_total", outcome="different") == 5)
        gap = abs(tower_logits(BATCH) - tower_logits(BATCH, NEXT)).max()
        assert client.metric("tensorsmith_shadow_difference_sum") == pytest.approx(5 * gap, rel=1e-4)

        (broken := client.service.releases.canary).engine.close()
        until(lambda: not on_canary(client, canary, [0]) and client.metric(OPEN, version=broken.version))
        assert not on_canary(client, canary, [0])
        until(lambda: client.metric("tensorsmith_shadow_requests_total", outcome="dropped"))


def test_a_broken_canary_falls_back_and_clients_mistakes_do_not_trip_it(artifact, canary):
    config = {"canary": {"artifact": canary, "percent": 100}, "circuit_breaker": {"recovery_timeout": "1h"}}
    with serve(artifact, config) as client:
        for _ in range(10):
            assert send(client, BATCH | {"user": np.array([0, 1, 50])}).status == 400
            assert send(client, BATCH, adapter="nobody").status == 400
            assert send(client, BATCH | {"dense": np.full((3, 5), 3e38, np.float32)}).status in (200, 422)
        assert client.metric(OPEN) == 0 and on_canary(client, canary, [1])

        unknown_to_canary = BATCH | {"user": np.array([0, 1, 45])}
        told = ask(client, unknown_to_canary)
        np.testing.assert_allclose(told.logits, tower_logits(unknown_to_canary), atol=1e-5)
        assert (told.notes, told.version) == ({"fallback": "canary"}, client.service.releases.stable.version)

        broken = client.service.releases.canary
        broken.engine.close()
        assert not on_canary(client, canary, range(12))
        assert client.metric(OPEN, version=broken.version) == client.metric(OPEN) == 1
        assert send(client, BATCH, path=f"{MODEL}/versions/{broken.version}").status == 503

        client.service.releases.stable.engine.close()
        statuses = [send(client, BATCH).status for _ in range(12)]
        assert statuses == sorted(statuses) and (statuses[0], statuses[-1]) == (500, 503)


def test_a_failing_store_is_not_the_canarys_fault_and_nan_is(artifact, canary, monkeypatch, caplog):
    config = {
        "canary": {"artifact": canary, "percent": 100},
        "circuit_breaker": {"recovery_timeout": "1h", "min_requests": 1},
        "cache": {"features": True},
    }
    get, troubles = LocalStore.get, [StoreDownError()]

    def flaky(*arguments):
        if troubles:
            raise troubles.pop()
        return get(*arguments)

    with serve(artifact, config) as client:
        client.post(f"{MODEL}/features", {"user": 1, "inputs": {"history": [3]}})
        monkeypatch.setattr(LocalStore, "get", flaky)
        assert ask(client, without(BATCH, "history"), user=1).notes["fallback"] == "canary"
        assert client.metric(OPEN) == 0
        caplog.clear()
        client.service.releases.canary.engine.run = lambda *_: {"logits": np.full((3, 3), np.nan, np.float32)}
        assert not on_canary(client, canary, [1])
        assert client.metric(OPEN) == 1 and "canary failed" in caplog.messages


def test_each_artifact_has_a_reward_rate(artifact, canary):
    with serve(artifact, {"canary": {"artifact": canary, "percent": 50}}) as client:
        version = client.service.releases.canary.version
        for told in (ask(client, BATCH, user=user) for user in range(12)):
            client.post(
                f"{MODEL}/feedback", {"id": told.id, "reward": 0.75 if told.version == version else 0.25}
            )
        assert client.metric("tensorsmith_artifact_reward_rate", version=version) == 0.75
        assert client.metric("tensorsmith_artifact_reward_rate") == 1


def test_a_canary_with_other_outputs_is_refused(artifact, tmp_path):
    recipe = write_recipe(tmp_path / "other", parse(GRAPH.replace("logits", "scores"), **tower_weights()))
    config = {"canary": {"artifact": tensorsmith.compile(recipe, tmp_path / "out"), "percent": 1}}
    with (
        pytest.raises(RecipeError, match=r"serve.yaml:1: .*output 'logits' is absent"),
        serve(artifact, config),
    ):
        pass


def test_rules_choose_the_target(artifact):
    rules = [{"target": "cpu", "scenes": ["live"]}, {"target": "ONNX", "min_rows": 4, "max_rows": 6}]
    with serve(artifact, {"workers": rules}) as client:
        for rows, scene, target in [
            (3, None, "cpu"),
            (4, "feed", "onnx"),
            (6, "live", "cpu"),
            (7, None, "cpu"),
        ]:
            told = ask(client, batch := tower_batch(rows), scene=scene)
            assert told.notes == {"target": target}
            np.testing.assert_allclose(told.logits, tower_logits(batch), atol=1e-5)
        assert client.metric("tensorsmith_batch_rows_sum", target="onnx") == 4
