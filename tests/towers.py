"""A small recommender as an ONNX file, which compiles in well under a second, and its answers in NumPy."""

import json
import subprocess
import sys

import numpy as np
import yaml

from tests.onnx_files import parse

GRAPH = """
tower (int64[batch] user, int64[batch, items] history, float[batch, 5] dense) => (float[batch, 3] logits) {
    u = Gather(users, user)
    h = Gather(films, history)
    axis = Constant<value = int64[1] {1}>()
    pooled = ReduceSum<keepdims = 0>(h, axis)
    x = Concat<axis = 1>(u, pooled, dense)
    a = Gemm<transB = 1>(x, first, bias)
    r = Relu(a)
    b = Gemm<transB = 1>(r, second)
    t = Tanh(b)
    logits = Gemm<transB = 1>(t, head)
}
"""


def tower_weights(seed=0):
    rng = np.random.default_rng(seed)
    shapes = {"users": (50, 12), "films": (70, 20), "first": (45, 37), "second": (33, 45), "head": (3, 33)}
    weights = {name: rng.normal(size=shape) / np.sqrt(shape[1]) for name, shape in shapes.items()}
    return {
        name: array.astype(np.float32) for name, array in (weights | {"bias": rng.normal(size=45)}).items()
    }


def tower_logits(batch, w=None):
    w = w or tower_weights()
    x = np.concatenate([w["users"][batch["user"]], w["films"][batch["history"]].sum(1), batch["dense"]], 1)
    return np.tanh(np.maximum(x @ w["first"].T + w["bias"], 0) @ w["second"].T) @ w["head"].T


def tower_batch(rows, items=4, seed=1):
    rng = np.random.default_rng(seed)
    return {
        "user": rng.integers(0, 50, rows),
        "history": rng.integers(0, 70, (rows, items)),
        "dense": rng.normal(size=(rows, 5)).astype(np.float32),
    }


def write_recipe(folder, model, **sections):
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "model.onnx").write_bytes(model.SerializeToString())
    recipe = {"name": "tower", "model": {"onnx": "model.onnx"}, **sections}
    (folder / "recipe.yaml").write_text(yaml.safe_dump(recipe, sort_keys=False))
    return folder / "recipe.yaml"


def write_tower(folder, weights=None, **sections):
    return write_recipe(folder, parse(GRAPH, **(weights or tower_weights())), **sections)


def read_json(path):
    return json.loads(path.read_text())


def contents(folder):
    return {path.relative_to(folder): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def python(code, *arguments, **options):
    command = [sys.executable, "-c", code, *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, check=False, **options)
