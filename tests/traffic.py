"""Asks a served tower for answers, and writes LoRAs for it without PyTorch."""

import asyncio
import json
from dataclasses import dataclass

import numpy as np
from safetensors.numpy import save_file

import tensorsmith
from tests.onnx_files import normal
from tests.sources import write_model
from tests.towers import tower_weights, write_tower

MODEL = "/v2/models/tower"
HEADS = ("a", "b", "spare")
DATATYPES = {"int64": "INT64", "float32": "FP32"}


@dataclass
class Told:
    outputs: dict
    version: str
    notes: dict
    id: str | None

    @property
    def logits(self):
        return self.outputs["logits"]


def send(client, batch, path=MODEL, id=None, **parameters):
    inputs = [
        {"name": name, "datatype": DATATYPES[a.dtype.name], "shape": a.shape, "data": a.ravel().tolist()}
        for name, a in batch.items()
    ]
    return client.post(f"{path}/infer", {"inputs": inputs, "parameters": parameters, "id": id})


def ask(client, batch, **parameters):
    reply = send(client, batch, **parameters)
    assert reply.status == 200, reply.body
    content = reply.json()
    outputs = {each["name"]: np.reshape(each["data"], each["shape"]) for each in content["outputs"]}
    return Told(outputs, content["model_version"], content.get("parameters", {}), content.get("id"))


def on_loop(client, work):
    return asyncio.run_coroutine_threadsafe(work, client.loop).result(60)


def without(batch, *names):
    return {name: array for name, array in batch.items() if name not in names}


def save_head(folder, rank, scale=0.25):
    """A LoRA on the tower's last layer. Returns the tower's weights with it merged."""
    down, up, weights = normal(rank, 33) * scale, normal(3, rank) * scale, tower_weights()
    folder.mkdir(parents=True)
    tensors = {"base_model.model.head.lora_A.weight": down, "base_model.model.head.lora_B.weight": up}
    save_file(tensors, folder / "adapter_model.safetensors")
    config = {"peft_type": "LORA", "r": rank, "lora_alpha": rank, "target_modules": ["head"]}
    (folder / "adapter_config.json").write_text(json.dumps(config))
    return weights | {"head": weights["head"] + up.astype(np.float64) @ down}


def compile_routed(folder):
    write_model(folder / "router", {}, "pass", "return dense[:, :3] * 2", arguments="dense")
    weights = {name: save_head(folder / name, rank) for rank, name in enumerate(HEADS, 2)}
    router = {"torch": "router/model.py:build", "fallback": "spare"}
    recipe = write_tower(
        folder, adapters={"lora": {name: name for name in HEADS}, "router": router}, targets=["cpu", "onnx"]
    )
    return tensorsmith.compile(recipe, folder / "artifact"), weights
