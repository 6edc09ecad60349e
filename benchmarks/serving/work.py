"""What the ranker's serving benchmarks share: its artifacts, real requests, and servers in processes of their own."""

from __future__ import annotations

import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import numpy as np

import tensorsmith
from tensorsmith.artifact.manifest import read_manifest
from tensorsmith.serving.http.keys import VARIABLE
from tensorsmith.serving.inference.tensors import TYPES
from tensorsmith.signature import Array, Batch

RECIPE = Path(__file__).parent.parent.parent / "recipes" / "ranker"
INFER = "/v2/models/ranker/infer"
TOLERANCE = 1e-4
"""A row's logit may move by rounding when it is run beside others."""
START_SECONDS = 120


@dataclass(frozen=True)
class Served:
    port: int
    pid: int

    def resident_bytes(self) -> int:
        return int(Path(f"/proc/{self.pid}/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")


def compile_ranker(out: Path, recipe: Path = RECIPE / "recipe.yaml") -> Path:
    """In another process, so that PyTorch stays out of the one that makes the load."""
    command = [sys.executable, "-m", "tensorsmith", "compile", str(recipe), "--out", str(out)]
    subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
    return out


def held_out_batches(artifact: Path, count: int, rows: int) -> list[Batch]:
    held_out = dict(np.load(RECIPE / "generated" / "held_out.npz"))
    order = np.random.default_rng(0).permutation(len(held_out.pop("label")))
    signature = read_manifest(artifact).signature
    return [
        signature.conform(signature.take_rows(held_out, part)) for part in np.resize(order, (count, rows))
    ]


def answers_of(artifact: Path, batches: Sequence[Batch]) -> list[Array]:
    with tensorsmith.load(artifact, threads=1) as engine:
        return [engine.run(batch)["output"] for batch in batches]


def infer_body(number: int, batch: Batch, *, wrap: bool = False) -> bytes:
    """In JSON. With `wrap`, each shape gains the leading axis that Triton's batcher needs."""
    inputs = [
        {
            "name": name,
            "datatype": TYPES[array.dtype.name][0],
            "shape": [1] * wrap + list(array.shape),
            "data": array.ravel().tolist(),
        }
        for name, array in batch.items()
    ]
    return compact({"id": str(number), "inputs": inputs})


def compact(content: Mapping[str, object]) -> bytes:
    return json.dumps(content, separators=(",", ":")).encode()


@contextmanager
def serve(artifact: Path, *options: str, key: str | None = None) -> Iterator[Served]:
    """`tensorsmith serve`, with its defaults."""
    command = [sys.executable, "-m", "tensorsmith", "serve", str(artifact), "--port", "0", *options]
    environment = {name: value for name, value in os.environ.items() if name != VARIABLE}
    with (
        tempfile.NamedTemporaryFile() as log,
        subprocess.Popen(command, stderr=log, env=environment | ({VARIABLE: key} if key else {})) as process,
    ):
        try:
            end = time.monotonic() + START_SECONDS
            while not (found := _listening(text := Path(log.name).read_text())):
                if process.poll() is not None or time.monotonic() > end:
                    raise RuntimeError(f"the server did not start:\n{text}")
                time.sleep(0.05)
            yield Served(found, process.pid)
        finally:
            process.terminate()


def _listening(log: str) -> int | None:
    events = (json.loads(line) for line in log.split("\n")[:-1] if line.startswith("{"))
    return next(
        (int(each["address"].rpartition(":")[2]) for each in events if each["event"] == "listening"), None
    )
