"""What a scrape shows, and that no client can add to its labels."""

import os
import re
import threading
from pathlib import Path

import numpy as np

import tensorsmith
from tensorsmith.artifact import TABLE_SUFFIX
from tensorsmith.serving import snapshot
from tensorsmith.serving.metrics import Metrics
from tests.infer_requests import INFER, body_of, output_of
from tests.servers import serve
from tests.tiered_towers import large_weights, skewed_batch, write_tiered
from tests.towers import tower_batch, tower_logits


def series(client):
    return set(re.findall(r"^(\w+(?:{.*})?) ", client.get("/metrics").body.decode(), re.MULTILINE))


def test_tables_on_disk_are_counted_and_never_read_on_the_event_loop(tmp_path, monkeypatch):
    monkeypatch.setattr(snapshot, "MOST_TABLE_BYTES", 0)
    with serve(tensorsmith.compile(write_tiered(tmp_path), tmp_path / "out")) as client:
        engine, threads = client.service.release().engine, set()
        run = engine.run
        engine.run = lambda *arguments: threads.add(threading.current_thread().name) or run(*arguments)
        for seed in range(8):
            batch = skewed_batch(3, seed=seed)
            found = output_of(client.post(INFER, body_of(batch)))
            np.testing.assert_allclose(found, tower_logits(batch, large_weights()), atol=1e-5)
        held = {os.path.realpath(each) for each in Path("/proc/self/fd").iterdir()}
        assert held & set(map(str, tmp_path.glob(f"out/cpu/*{TABLE_SUFFIX}")))
        assert threads == {"tensorsmith batch_0"}
        for name, table in engine.stats()["tables"].items():
            assert client.metric("tensorsmith_table_hits_total", table=name) == table["hits"] > 0
        assert client.metric("tensorsmith_table_misses_total") > 0
        assert client.metric("tensorsmith_request_seconds_count", route="infer") == 8
        assert client.metric("tensorsmith_batch_rows_sum") == 24
        assert client.metric("process_resident_memory_bytes") > 0


def test_clients_cannot_add_series(compiled_tower):
    def ask(word):
        client.get(f"/{word}")
        client.post(f"/v2/models/{word}/infer", {})
        client.post(f"/v2/models/tower/versions/{word}/infer", body_of(tower_batch(1)))
        for key in ("adapter", "user", "scene", word):
            client.post(INFER, body_of(tower_batch(1), parameters={key: word}))
        return series(client)

    with serve(compiled_tower / "artifact") as client:
        series(client)
        assert ask("one") == ask("another")


def test_a_forgotten_version_leaves_no_series():
    metrics = Metrics()
    for version in ("old", "new"):
        metrics.count_request("infer", 200, 0.1, version)
    metrics.forget("old")
    samples = [sample for family in metrics.registry.collect() for sample in family.samples]
    assert {sample.labels["version"] for sample in samples if "version" in sample.labels} == {"new"}
