"""A server whose folder changes while it answers."""

import os
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import tensorsmith
from tensorsmith.artifact.manifest import read_manifest
from tensorsmith.serving import watching
from tests.infer_requests import INFER, body_of, output_of, save_tower_adapter
from tests.onnx_files import parse
from tests.ranks import Mixer
from tests.servers import serve, until
from tests.towers import tower_batch, tower_logits, tower_weights, write_recipe, write_tower

BATCH = tower_batch(2)


@pytest.fixture(autouse=True)
def quick_watch(monkeypatch):
    monkeypatch.setattr(watching, "PERIOD", 0.02)


def version_of(client):
    return client.get("/v2/models/tower").json()["versions"][0]


@pytest.mark.parametrize("way", ["compile", "copy"])
def test_every_reply_is_right_for_the_version_that_it_names(artifact, tmp_path, way):
    recipe, done = write_tower(tmp_path / "next", tower_weights(1)), threading.Event()
    first = read_manifest(artifact).id

    def ask():
        while not done.wait(0.005):
            reply = client.post(INFER, body_of(BATCH))
            found, weights = output_of(reply), tower_weights(int(reply.json()["model_version"] != first))
            np.testing.assert_allclose(found, tower_logits(BATCH, weights), atol=1e-5)

    with serve(artifact) as client, ThreadPoolExecutor(3) as pool:
        old, asking = client.service.release().engine, [pool.submit(ask) for _ in range(3)]
        try:
            if way == "compile":
                tensorsmith.compile(recipe, artifact)
            else:
                shutil.copytree(tensorsmith.compile(recipe, tmp_path / "out"), artifact, dirs_exist_ok=True)
            until(lambda: version_of(client) != first and old._executor is None)
        finally:
            done.set()
        for each in asking:
            each.result()
        found = output_of(client.post(INFER, body_of(BATCH)))
        np.testing.assert_allclose(found, tower_logits(BATCH, tower_weights(1)), atol=1e-5)


def test_a_bad_artifact_leaves_the_old_one_serving(artifact, tmp_path, caplog):
    echo = parse("echo (float[batch] x) => (float[batch] y) { y = Identity(x) }")
    good = tensorsmith.compile(write_tower(tmp_path / "next", tower_weights(1)), tmp_path / "good")
    os.truncate(shutil.copytree(good, tmp_path / "cut") / "cpu" / "model.onnx", 10)
    (tmp_path / "half").mkdir()
    (tmp_path / "half" / "manifest.json").write_text("{")
    bad = {
        "cut short or altered: it has": tmp_path / "cut",
        "not valid JSON": tmp_path / "half",
        "clients ask this server for 'tower'": Mixer(tmp_path / "split", 1, [0]).path,
        "inputs or outputs": tensorsmith.compile(write_recipe(tmp_path / "echo", echo), tmp_path / "other"),
    }
    live = tmp_path / "live"

    def point_at(folder):
        (tmp_path / "link").symlink_to(folder)
        (tmp_path / "link").replace(live)

    def refusals():
        return "".join(str(each.fields["cause"]) for each in caplog.records if each.msg == "artifact refused")

    point_at(artifact)
    with serve(live) as client:
        for cause, folder in bad.items():
            point_at(folder)
            until(lambda cause=cause: cause in refusals())
            found = output_of(client.post(INFER, body_of(BATCH)))
            np.testing.assert_allclose(found, tower_logits(BATCH), atol=1e-5)
        assert client.metric("tensorsmith_reloads_total", outcome="refused") >= len(bad)
        point_at(good)
        until(lambda: version_of(client) == read_manifest(good).id)


def test_a_loaded_adapter_reaches_every_replica_and_the_next_artifact(tmp_path):
    save_tower_adapter(tmp_path / "first")
    merged = save_tower_adapter(tmp_path / "later", 1)
    tensorsmith.compile(write_tower(tmp_path, adapters={"lora": {"first": "first"}}), tmp_path / "tower")
    admin = "/v2/repository/models/tower"
    with serve(
        tmp_path / "tower", {"admin": {"folder": tmp_path}}, key="key", threads=2, replicas=2
    ) as client:
        for path, body in (("adapters/later/load", {"path": "later"}), ("load", {})):
            assert client.post(f"{admin}/{path}", body).status == 200
            for _ in range(2):
                found = output_of(client.post(INFER, body_of(BATCH, parameters={"adapter": "later"})))
                np.testing.assert_allclose(found, tower_logits(BATCH, merged), atol=1e-5)
            assert client.metric("tensorsmith_adapter_rows_total", adapter="later") == 4
            assert client.metric("tensorsmith_replicas") == 2
