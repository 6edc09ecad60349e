import json
from collections import Counter

import numpy as np

from tests.servers import serve, until
from tests.towers import tower_batch, tower_logits
from tests.traffic import HEADS, MODEL, ask, on_loop, save_head, send, without

BATCH = tower_batch(6) | {"dense": np.eye(5, dtype=np.float32)[[0, 1, 2, 0, 1, 1]]}
ROUTES = np.array([0, 1, 2, 0, 1, 1])
FOR_A = {name: array[:1] for name, array in BATCH.items()}


def check(told, batch, weights, heads):
    answers = np.choose(np.array(heads)[:, None], [tower_logits(batch, weights[name]) for name in HEADS])
    np.testing.assert_allclose(told.logits, answers, atol=1e-5)
    assert told.outputs["adapter"].tolist() == list(heads)


def test_a_missing_feature_takes_the_fallback_head(routed_tower, tmp_path):
    artifact, weights = routed_tower
    (tmp_path / "cold.json").write_text(json.dumps({"history": [3, 4]}))
    rules = [{"target": "onnx", "adapters": ["b"]}]
    with serve(artifact, {"cache": {"cold_start": tmp_path / "cold.json"}, "workers": rules}) as client:
        filled = BATCH | {"history": np.array([[3, 4]] * 6)}
        check(told := ask(client, without(BATCH, "history")), filled, weights, [2] * 6)
        assert told.notes == {
            "cold_start": "history",
            "fallback": "features",
            "adapter": "spare",
            "target": "cpu",
        }
        check(told := ask(client, without(BATCH, "history"), adapter="b"), filled, weights, [1] * 6)
        assert told.notes["target"] == "onnx"
        np.testing.assert_allclose(ask(client, BATCH, adapter="").logits, tower_logits(BATCH), atol=1e-5)


def test_only_the_rows_of_a_broken_head_fall_back(routed_tower, tmp_path, caplog):
    artifact, weights = routed_tower
    save_head(tmp_path / "overflowing", 2, scale=1e25)
    with serve(
        artifact, {"circuit_breaker": {"recovery_timeout": "1h"}, "cache": {"results": True}}
    ) as client:
        check(ask(client, BATCH), BATCH, weights, ROUTES)
        on_loop(client, client.service.releases.load_adapter("b", tmp_path / "overflowing"))
        for _ in range(6):
            check(told := ask(client, BATCH), BATCH, weights, np.where(ROUTES == 1, 2, ROUTES))
            assert told.notes["fallback"] == "adapter"
        assert {each.fields["adapter"] for each in caplog.records if each.msg == "adapter failed"} == {"b"}
        assert (
            client.metric("tensorsmith_breaker_open", adapter="b")
            == client.metric("tensorsmith_breaker_open")
            == 1
        )
        check(told := ask(client, BATCH, adapter="b"), BATCH, weights, [2] * 6)
        assert (told.notes["fallback"], told.notes["adapter"]) == ("adapter", "spare")
        assert "fallback" not in ask(client, FOR_A).notes

        on_loop(client, client.service.releases.load_adapter("b", artifact.parent / "b"))
        check(ask(client, BATCH), BATCH, weights, ROUTES)
        assert client.metric("tensorsmith_breaker_open") == 0
        assert send(client, BATCH, adapter="nobody").status == 400


def test_a_head_that_fails_while_it_is_explored_is_logged(routed_tower, tmp_path, caplog):
    artifact, weights = routed_tower
    save_head(tmp_path / "overflowing", 2, scale=1e25)
    with serve(artifact, {"exploration": {"heads": "b"}}) as client:
        on_loop(client, client.service.releases.load_adapter("b", tmp_path / "overflowing"))
        check(ask(client, FOR_A), FOR_A, weights, [0])
    assert [each.fields["adapter"] for each in caplog.records if each.msg == "adapter failed"] == ["b"]


def test_a_shadow_answers_a_cold_user_with_its_own_fallback_head(routed_tower, tmp_path):
    artifact, _ = routed_tower
    (tmp_path / "cold.json").write_text(json.dumps({"history": [3, 4]}))
    config = {
        "cache": {"cold_start": tmp_path / "cold.json"},
        "canary": {"artifact": artifact, "shadow": True},
    }
    with serve(artifact, config) as client:
        for outcome, fallback in (("same", "spare"), ("different", "a")):
            client.service.releases.canary.fallback = fallback
            ask(client, without(BATCH, "history"))
            until(lambda: client.metric("tensorsmith_shadow_requests_total", outcome=outcome) == 1, 5)  # noqa: B023


def test_a_new_head_wins_its_segment_and_leaves_the_cache_true(routed_tower, tmp_path):
    artifact, weights = routed_tower
    weights = weights | {"new": save_head(tmp_path / "new", 5)}
    config = {"exploration": {"min_share": 0.15, "seed": 0}, "cache": {"results": True}}
    with serve(artifact, config) as client:
        on_loop(client, client.service.releases.load_adapter("new", tmp_path / "new"))
        served = []
        for _ in range(240):
            told = ask(client, FOR_A, scene="feed")
            served.append(head := told.notes.get("adapter", "a"))
            assert told.notes.get("explored", False) == (head != "a")
            np.testing.assert_allclose(told.logits, tower_logits(FOR_A, weights[head]), atol=1e-5)
            if head == "new":
                assert client.post(f"{MODEL}/feedback", {"id": told.id, "click": True}).json() == {
                    "outcome": "accepted"
                }
        assert Counter(served[-80:])["new"] > 40 and min(Counter(served).values()) >= 0.15 * 240 - 1
        assert (
            Counter(ask(client, FOR_A, scene="shop").notes.get("adapter", "a") for _ in range(40))["a"] > 20
        )

        ask(client, FOR_A, adapter="b", id="mine")
        for id, outcome in [("mine", "accepted"), ("mine", "repeated"), ("never", "unknown")]:
            assert client.post(f"{MODEL}/feedback", {"id": id, "reward": 0.5}).json() == {"outcome": outcome}
            assert client.metric("tensorsmith_feedback_total", outcome=outcome) >= 1
        assert client.metric("tensorsmith_reward_total") == served.count("new") + 0.5
        assert client.metric("tensorsmith_head_reward_rate", adapter="new") > 0.8
        for bad in (
            {"id": "mine"},
            {"id": "mine", "reward": 2},
            {"reward": 1},
            {"id": "mine", "reward": True},
        ):
            assert client.post(f"{MODEL}/feedback", bad).status == 400
