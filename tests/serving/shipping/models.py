"""Small ONNX sources to ship, and artifacts whose manifests claim what cannot be built without a GPU."""

import json
from dataclasses import replace

import numpy as np
from safetensors.numpy import save_file

import tensorsmith
from tensorsmith.artifact.manifest import read_manifest
from tensorsmith.artifact.writing import seal
from tests.onnx_files import normal, parse
from tests.towers import GRAPH, tower_weights, write_recipe

WEIGHT = normal(5, 3)
DENSE = "dense (float[batch, 5] x) => (float[batch, 3] y) { m = MatMul(x, w) y = Tanh(m) }"
SCORE = """score (float[batch, 5] x) => (float[batch] y) {
    m = MatMul(x, w) axis = Constant<value = int64[1] {1}>() y = ReduceSum<keepdims = 0>(m, axis)
}"""
PAIR = SCORE.replace("(float[batch] y)", "(float[batch] y, float[batch, 3] m)")
CENTRED = """centred (float[batch, 5] x) => (float[batch, 3] y) {
    m = MatMul(x, w) axis = Constant<value = int64[1] {0}>() mean = ReduceMean(m, axis) y = Sub(m, mean)
}"""
TOTAL = """total (float[batch, 5] x, float scale) => (float y) {
    m = MatMul(x, w) sum = ReduceSum<keepdims = 0>(m) y = Mul(sum, scale)
}"""
DOWN, UP = normal(2, 37), normal(45, 2)


def compile_graph(folder, text, weights=None, **sections):
    model = parse(text, **({"w": WEIGHT} if weights is None else weights))
    return tensorsmith.compile(write_recipe(folder, model, **sections), folder / "artifact")


def compile_adapted_tower(folder):
    """Its adapter `legal` makes the weights `legal_weights()`."""
    weights = tower_weights()
    weights["first.weight"] = weights.pop("first")
    (folder / "legal").mkdir(parents=True)
    config = {"peft_type": "LORA", "r": 2, "lora_alpha": 3, "target_modules": ["first"]}
    (folder / "legal/adapter_config.json").write_text(json.dumps(config))
    tensors = {
        f"base_model.model.first.lora_{side}.weight": each
        for side, each in zip("AB", (DOWN, UP), strict=True)
    }
    save_file(tensors, folder / "legal/adapter_model.safetensors")
    graph = GRAPH.replace("first", '"first.weight"')
    return compile_graph(
        folder, graph, weights, adapters={"lora": {"legal": "legal"}}, targets=["cpu", "onnx"]
    )


def legal_weights():
    weights = tower_weights()
    return weights | {"first": weights["first"] + np.float32(1.5) * UP @ DOWN}


def rewrite(artifact, change):
    """Replaces the manifest by `change(manifest)`, with the hashes of the files as they are now."""
    seal(artifact, replace(change(read_manifest(artifact)), files={}))
    return artifact
