"""The routes that load artifacts and adapters, and the folder that they keep to."""

import os
import shutil

import numpy as np
import pytest
import tritonclient.http as triton

import tensorsmith
from tests.infer_requests import INFER, body_of, output_of, save_tower_adapter
from tests.servers import serve
from tests.towers import tower_batch, tower_logits, tower_weights, write_tower
from tests.traffic import on_loop

LOAD = "/v2/repository/models/tower/load"
BATCH = tower_batch(3)


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    """`models` is the admin folder, and all else lies outside it."""
    root = tmp_path_factory.mktemp("admin")
    models = root / "models"
    save_tower_adapter(root / "models-private")
    adapters = {"lora": {"first": str(root / "models-private")}}
    for seed, name in enumerate(("tower", "next")):
        tensorsmith.compile(write_tower(root / name, tower_weights(seed), adapters=adapters), models / name)
    os.truncate(next(shutil.copytree(models / "next", models / "cut").glob("cpu/*.onnx")), 10)
    (models / "door").symlink_to(root / "models-private")
    (models / "loop").symlink_to("loop")
    shutil.copytree(root / "models-private", models / "linked", copy_function=os.symlink)
    (models / "indirect").mkdir()
    (models / "indirect" / "inner").symlink_to("../linked")
    (models / "current").symlink_to("next")
    return root


@pytest.fixture
def client(root):
    with serve(root / "models" / "tower", {"admin": {"folder": root / "models"}}, key="key") as client:
        yield client


def check(client, weights, **parameters):
    found = output_of(client.post(INFER, body_of(BATCH, parameters=parameters)))
    np.testing.assert_allclose(found, tower_logits(BATCH, weights), atol=1e-5)


def test_an_artifact_is_replaced_and_a_bad_one_changes_nothing(client):
    assert client.post(LOAD, {}, {"Authorization": ""}).status == 401
    loaded = client.post(LOAD, {"parameters": {"path": "current"}}).json()
    assert client.get("/v2/models/tower").json()["versions"] == [loaded["model_version"]]
    for parameters in ({"path": "cut"}, {"path": "."}, {"config": "{}"}):
        assert client.post(LOAD, {"parameters": parameters}).status in (400, 403)
    check(client, tower_weights(1))
    with triton.InferenceServerClient(client.address) as own:
        own.load_model("tower", {"Authorization": "Bearer key"})
    check(client, tower_weights(0))


def test_adapters_come_and_go_under_both_protocols(client, root):
    one, two = (
        save_tower_adapter(root / "models" / name, seed) for seed, name in enumerate(("one", "two"), 1)
    )
    route = "/v2/repository/models/tower/adapters/l%C3%A9gal"
    assert client.post(f"{route}/load", {"path": "one"}).json() == {"adapters": ["first", "légal"]}
    check(client, one, adapter="légal")
    second = {"lora_name": "légal", "lora_path": str(root / "models" / "two")}
    for wrong in ({"load_inplace": False}, {"lora_name": "tower"}, {"lora_path": "next"}):
        assert client.post("/v1/load_lora_adapter", second | wrong).status == 400
    check(client, one, adapter="légal")
    assert client.post("/v1/load_lora_adapter", second).status == 200
    check(client, two, adapter="légal")
    assert client.post("/v1/unload_lora_adapter", {"lora_name": "first"}).json() == {"adapters": ["légal"]}
    assert client.post(f"{route}/unload").json() == {"adapters": []}
    assert client.post(f"{route}/unload").status == 404


def test_nothing_is_read_from_outside_the_folder(client, root):
    outside = ("../models-private", "../absent", str(root / "models-private"), "door", "linked", "indirect")
    for path in (*outside, "someone/adapter", "~", "loop", "a\0b", "x" * 300, "", 3):
        status = 403 if path in outside else 400
        assert client.post(LOAD, {"parameters": {"path": path}}).status == status, path
        reply = client.post("/v1/load_lora_adapter", {"lora_name": "new", "lora_path": path})
        assert reply.status == status and reply.json()["error"]["message"], path
    assert client.service.release().engine.list_adapters() == ["first"]


def test_loading_the_link_that_is_served_goes_on_following_it(root):
    (link := root / "models" / "moving").symlink_to("tower")
    with serve(link, {"admin": {"folder": root / "models"}}, key="key") as client:
        assert client.post(LOAD, {"parameters": {"path": "moving"}}).status == 200
        link.unlink()
        link.symlink_to("next")
        on_loop(client, client.service.releases.replace())
        check(client, tower_weights(1))
