"""Loads `cuda` artifacts on the stand-in libraries, calls each, and prints what the real provider did, as JSON."""

import ctypes
import json
import sys
from pathlib import Path

import tensorsmith
from tensorsmith.artifact.manifest import read_manifest
from tensorsmith.synthetic import synthetic_batch

COUNTERS = ("launches", "captures", "replays", "unsafe", "largest_copy")


def counter(name, library="libcudart.so.13"):
    return ctypes.c_long.in_dll(ctypes.CDLL(library), f"stand_in_{name}")


def dry_run(folder):
    manifest = read_manifest(folder)
    with tensorsmith.load(folder, "cuda") as engine:
        for name in COUNTERS:
            counter(name).value = 0
        device = engine._executor._device if manifest.targets["cuda"].host else engine._executor
        parts = device.session.get_provider_graph_assignment_info()
        operators = {node.op_type for part in parts if "CUDA" in part.ep_name for node in part.get_nodes()}
        found = {"operators": sorted(operators)}
        if manifest.decoder:
            engine.generate([[5, 6, 7], list(range(3, 20))], 30, ignore_eos=True)
        elif "Conv" not in operators:
            sizes = {name: axis.opt for name, axis in manifest.signature.axes.items()}
            outputs = engine.run(synthetic_batch(manifest.signature, sizes))
            found["shapes"] = {name: array.shape for name, array in outputs.items()}
        return found | engine.stats() | {name: counter(name).value for name in COUNTERS}


def attempt(folder):
    try:
        return dry_run(Path(folder))
    except tensorsmith.TensorsmithError as error:
        return {"error": str(error)}


if __name__ == "__main__":
    print(json.dumps([attempt(folder) for folder in sys.argv[1:]]))
