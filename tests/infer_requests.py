"""Inference requests in JSON, a tower's adapters, and a way to hold an engine up."""

import json
import threading
from contextlib import contextmanager

import numpy as np
from safetensors.numpy import save_file

from tensorsmith.serving.inference.tensors import TYPES
from tests.servers import PATIENCE
from tests.towers import tower_weights

INFER = "/v2/models/tower/infer"


def body_of(batch, **rest):
    inputs = [
        {"name": name, "datatype": TYPES[a.dtype.name][0], "shape": list(a.shape), "data": a.ravel().tolist()}
        for name, a in batch.items()
    ]
    return {"inputs": inputs, **rest}


def output_of(reply):
    assert reply.status == 200, reply.body
    output = reply.json()["outputs"][0]
    return np.reshape(output["data"], output["shape"])


def save_tower_adapter(folder, seed=0):
    """Returns the tower's weights with it merged in."""
    rng, weights = np.random.default_rng(seed), tower_weights()
    down, up = (rng.normal(size=shape).astype(np.float32) / 4 for shape in ((3, 45), (33, 3)))
    folder.mkdir(parents=True)
    tensors = {"base_model.model.second.lora_A.weight": down, "base_model.model.second.lora_B.weight": up}
    save_file(tensors, folder / "adapter_model.safetensors")
    config = {"peft_type": "LORA", "r": 3, "lora_alpha": 3, "target_modules": ["second"]}
    (folder / "adapter_config.json").write_text(json.dumps(config))
    return weights | {"second": weights["second"] + up @ down}


@contextmanager
def held_up(client):
    """The engine waits until the block ends. For a server that has had no request, and so runs it in a thread."""
    engine, free = client.service.release().engine, threading.Event()
    run = engine.run
    engine.run = lambda *arguments: free.wait(PATIENCE) and run(*arguments)
    try:
        yield
    finally:
        free.set()
