"""Each pass that does less work, on and off: DistilBERT on padded batches, and the ranker on one user's candidates.

Run `recipes/ranker/train.py` first.
"""

from __future__ import annotations

import argparse
import shutil
import tempfile
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import yaml
from transformers import AutoTokenizer

import tensorsmith
from benchmarks.harness import THREADS, print_table
from tensorsmith.artifact import MANIFEST
from tensorsmith.artifact.manifest import read_manifest
from tensorsmith.graph import files
from tensorsmith.passes.less_work import SkipTokens
from tensorsmith.progress import ignore
from tensorsmith.runtime.engine import Engine
from tensorsmith.runtime.executors.cpu import CpuExecutor
from tensorsmith.signature import Batch
from tensorsmith.synthetic import synthetic_batch
from tensorsmith.targets import cpu

Turns = list[list[Batch]]

RECIPES = Path(__file__).parent.parent / "recipes"
NEITHER = {"Neither": {"skip_padding": False, "skip_unread": False}}
SKIPPING = {
    "skip_unread": SkipTokens(padding=False),
    "skip_padding": SkipTokens(unread=False),
    "Both": SkipTokens(),
}
RANKER: dict[str, dict[str, Any]] = {"Off": {}, "share_inputs": {"share_inputs": ["user", "history"]}}
BATCH, TIMED_BATCHES, CANDIDATES = 16, 24, 256
TOWERS = """<ir_version: 10, opset_import: ["": 23]>
towers (int64[batch] user, int64[batch, 50] history, int64[batch] film) => (float[batch, 1] score) {
    who = Gather(users, user)
    seen = Gather(films, history)
    axis = Constant<value = int64[1] {1}>()
    pooled = ReduceMean<keepdims = 0>(seen, axis)
    profile = Concat<axis = 1>(who, pooled)
    wide = MatMul(profile, first)
    hidden = Relu(wide)
    taste = MatMul(hidden, second)
    candidate = Gather(films, film)
    pair = Concat<axis = 1>(taste, candidate)
    mixed = MatMul(pair, third)
    top = Relu(mixed)
    score = MatMul(top, head)
}"""
TOWER_WEIGHTS = {"users": (1000, 64), "films": (9000, 64), "first": (128, 512), "second": (512, 64)}
TOWER_WEIGHTS |= {"third": (128, 128), "head": (128, 1)}


def compiled(recipe: Path, variants: Mapping[str, Mapping[str, Any]], folder: Path) -> dict[str, Path]:
    """The recipe with each variant's keys under `passes`. An artifact that is already there is kept."""
    artifacts = {name: folder / f"{recipe.name}-{name}" for name in variants}
    for name, artifact in artifacts.items():
        if not (artifact / MANIFEST).exists():
            path = shutil.copytree(recipe, folder / recipe.name, dirs_exist_ok=True) / "recipe.yaml"
            sections = yaml.safe_load(path.read_text())
            sections["passes"] |= variants[name]
            path.write_text(yaml.safe_dump(sections, sort_keys=False))
            tensorsmith.compile(path, artifact)
    return artifacts


def towers(folder: Path) -> dict[str, Path]:
    """A ranker with random weights, most of whose work is in the user's own layers."""
    model, random = onnx.parser.parse_model(TOWERS), np.random.default_rng(0)
    for name, shape in TOWER_WEIGHTS.items():
        weight = random.normal(0, 0.1, shape).astype(np.float32)
        model.graph.initializer.append(onnx.numpy_helper.from_array(weight, name))
    (source := folder / "sources" / "towers").mkdir(parents=True, exist_ok=True)
    onnx.save(model, source / "model.onnx")
    (source / "recipe.yaml").write_text("{name: towers, model: {onnx: model.onnx}, passes: {quantize: true}}")
    return compiled(source, RANKER, folder)


def sentences(path: Path, model: str) -> dict[str, Turns]:
    tokenizer = AutoTokenizer.from_pretrained(model)
    texts = [line.rsplit("\t", 1)[0] for line in path.read_text().splitlines()]

    def batches(size: int, count: int) -> list[Batch]:
        parts = (texts[at : at + size] for at in range(0, size * count, size))
        encoded = (tokenizer(part, padding=True, return_tensors="np") for part in parts)
        return [{name: each[name] for name in ("input_ids", "attention_mask")} for each in encoded]

    padded = batches(BATCH, TIMED_BATCHES)
    masks = np.concatenate([batch["attention_mask"].ravel() for batch in padded])
    full = [batch | {"attention_mask": np.ones_like(batch["attention_mask"])} for batch in padded[:8]]
    return {
        f"Batches of {BATCH}, {1 - masks.mean():.0%} padding": [[batch] for batch in padded],
        f"Batches of {BATCH}, no padding": [[batch] for batch in full],
        "One sentence": [[batch] for batch in batches(1, 4 * BATCH)],
    }


def candidates(artifact: Path, pool: Batch | None = None) -> dict[str, Turns]:
    """Rows of `pool`, or synthetic ones, give the films, and some of them the users."""
    signature, random = read_manifest(artifact).signature, np.random.default_rng(0)
    pool = pool or synthetic_batch(signature, {"batch": 10_000})
    count = signature.count_rows(pool)

    def batch(rows: int, users: int) -> Batch:
        owners = np.repeat(random.integers(0, count, users), rows // users)
        shared = {name: pool[name][owners] for name in RANKER["share_inputs"]["share_inputs"]}
        return signature.take_rows(pool, random.integers(0, count, rows)) | shared

    sizes = {
        f"{CANDIDATES} candidates, one user": (CANDIDATES, 1),
        f"{CANDIDATES} candidates, 8 users": (CANDIDATES, 8),
        f"{CANDIDATES} rows, each another user": (CANDIDATES, CANDIDATES),
        "One row": (1, 1),
    }
    return {name: [[batch(*size) for _ in range(100)]] * 9 for name, size in sizes.items()}


def compare(engines: Mapping[str, Engine | CpuExecutor], loads: Mapping[str, Turns], pause: float) -> None:
    """Engines alternate turn by turn, with a `pause` for idle threads to stop. A gain is the turns' median ratio."""

    def timed(engine: Engine | CpuExecutor, batches: Sequence[Batch]) -> float:
        time.sleep(pause)
        started = time.perf_counter()
        for batch in batches:
            engine.run(batch)
        return (time.perf_counter() - started) * 1000 / len(batches)

    rows = []
    for load, turns in loads.items():
        first, *others = (next(iter(engine.run(turns[0][0]).values())) for engine in engines.values())
        times = np.array([[timed(engine, turn) for engine in engines.values()] for turn in turns])
        cells = map("{:.3g} ({:.2f})".format, np.median(times, 0), np.median(times[:, :1] / times, 0))
        rows.append([load, *cells, f"{max(np.abs(each - first).max() for each in others):.2g}"])
    print_table(["Work", *engines, "Largest difference"], rows)
    for engine in engines.values():
        engine.close()


def encoders(artifact: Path, scratch: Path) -> dict[str, CpuExecutor]:
    """The passes run last, so each engine is built from the graph of one artifact that has neither."""
    graph = files.load(artifact / read_manifest(artifact).targets["cpu"].model)
    graphs = {"Neither": graph} | {name: skip(graph).model for name, skip in SKIPPING.items()}
    return {
        name: CpuExecutor(scratch, cpu.build(each, scratch / name, ignore), THREADS, takes_turns=True)
        for name, each in graphs.items()
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sentences", type=Path, help="text<TAB>label, such as SST-2's development split")
    parser.add_argument("--artifacts", type=Path, help="a folder that keeps the engines for later runs")
    parser.add_argument("--compile-only", action="store_true")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        folder = arguments.artifacts or Path(name)
        rankers, deeper = compiled(RECIPES / "ranker", RANKER, folder), towers(folder)
        plain = compiled(RECIPES / "distilbert", NEITHER, folder)["Neither"]
        if arguments.compile_only:
            return
        loads = sentences(arguments.sentences, read_manifest(plain).recipe["model"]["hf"])
        compare(encoders(plain, Path(name)), loads, pause=0)
        held_out = dict(np.load(RECIPES / "ranker" / "generated" / "held_out.npz"))
        for artifacts, pool in ((rankers, held_out), (deeper, None)):
            engines = {key: tensorsmith.load(path, threads=THREADS) for key, path in artifacts.items()}
            compare(engines, candidates(artifacts["Off"], pool), pause=0.04)


if __name__ == "__main__":
    main()
