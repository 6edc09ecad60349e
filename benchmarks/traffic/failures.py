"""A steady load on the ranker while Redis is frozen and killed, the canary's tables are ruined, and both recover.

Run `recipes/ranker/train.py` first. An answer is right if it is that of the artifact that the reply names, for the
features that the reply says it used.
"""

from __future__ import annotations

import argparse
import asyncio
import gc
import shutil
import signal
import tempfile
import urllib.request
from collections.abc import Callable, Mapping, Sequence
from contextlib import closing
from functools import partial
from pathlib import Path

import numpy as np
import orjson
import uvloop
from prometheus_client.parser import text_string_to_metric_families

from benchmarks.harness import print_table
from benchmarks.serving import work
from benchmarks.serving.clients import RIGHT, WRONG, Clients, counts, percentile_ms
from benchmarks.traffic import wire
from benchmarks.traffic.movielens import COLD_HISTORY
from benchmarks.traffic.redis_server import RedisServer
from tensorsmith.artifact.manifest import read_manifest
from tensorsmith.serving.traffic.stores import key_of
from tensorsmith.signature import Array, Batch

USERS = 4000
ROWS = 10
NOTES = {
    "canary": "By the canary",
    "fell back": "Fell back from it",
    "cold": "Cold start",
    "hit": "Result hits",
}


class NotedClients(Clients):
    """An outcome's `version` lists those of `NOTES` that its reply had."""

    def __init__(self, port: int, batches: Sequence[Batch], stable: Path, canary: Path) -> None:
        own = [each | {"history": each["history"][[0] * ROWS]} for each in batches]
        cold = [each | {"history": np.tile(COLD_HISTORY, (ROWS, 1))} for each in batches]
        self._canary = read_manifest(canary).id
        self._expected: dict[tuple[str, bool], Sequence[Array]] = {
            (read_manifest(artifact).id, filled is cold): work.answers_of(artifact, filled)
            for artifact in (stable, canary)
            for filled in (own, cold)
        }
        bodies = [
            wire.infer_body({name: array for name, array in batch.items() if name != "history"}, user=user)
            for user, batch in enumerate(batches)
        ]
        super().__init__(port, bodies, {})

    def _judge_answer(self, number: int, body: bytes) -> tuple[str, str]:
        reply = orjson.loads(body)
        version, notes = reply["model_version"], reply["parameters"]
        gap = np.abs(
            self._expected[version, "cold_start" in notes][number] - reply["outputs"][0]["data"]
        ).max()
        had = (
            version == self._canary,
            "canary" in notes.get("fallback", ""),
            "cold_start" in notes,
            notes["cache"] == "hit",
        )
        return RIGHT if gap <= work.TOLERANCE else WRONG, ",".join(np.array(list(NOTES))[list(had)])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--artifact", type=Path, help="the ranker, if it is compiled already")
    parser.add_argument("--canary", type=Path, help="the same for canary.yaml")
    parser.add_argument("--rate", type=int, default=1000, help="requests a second")
    parser.add_argument("--seconds", type=float, default=4, help="of each phase")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as name, closing(RedisServer(Path(name))) as redis:
        stable = options.artifact or work.compile_ranker(Path(name, "ranker"))
        built = options.canary or work.compile_ranker(
            Path(name, "built"), Path(__file__).with_name("canary.yaml")
        )
        canary = shutil.copytree(built, Path(name, "canary"))
        batches = work.held_out_batches(stable, USERS, ROWS)
        config = {
            "cache": {"url": redis.url, "features": True, "results": True, "cold_start": "cold.json"},
            # The clients and Redis need the other core.
            "threads": 1,
            "canary": {"artifact": canary, "percent": 50},
            "circuit_breaker": {"failure_threshold": 0.3, "recovery_timeout": "1s"},
        }
        _write_features(redis, batches)
        with wire.serve(stable, config, {"history": COLD_HISTORY}) as served:
            clients = NotedClients(served.port, batches, stable, canary)
            phases = _phases(redis, _open_tables(served.pid), batches)
            gc.disable()
            rows = uvloop.run(_play(clients, served.port, phases, options.rate, options.seconds))
    print_table(
        ["Phase", "Right", "Shed", "Wrong", "Failed", *NOTES.values(), "p99, ms", "Open at its end"], rows
    )


def _phases(
    redis: RedisServer, tables: Mapping[Path, bytes], batches: Sequence[Batch]
) -> dict[str, Callable[[], object]]:
    def repair() -> None:
        _overwrite(tables)
        redis.start()
        _write_features(redis, batches)

    return {
        "Healthy": lambda: None,
        "Redis frozen": lambda: redis.process.send_signal(signal.SIGSTOP),
        "Redis thawed": lambda: redis.process.send_signal(signal.SIGCONT),
        "Redis killed": redis.close,
        "Canary broken too": partial(_overwrite, {path: bytes(len(old)) for path, old in tables.items()}),
        "Both repaired": repair,
    }


def _open_tables(pid: int) -> dict[Path, bytes]:
    """The server's private copies of the canary's tables, which only its descriptors still name."""
    descriptors = Path(f"/proc/{pid}/fd").iterdir()
    if not (found := {each: each.read_bytes() for each in descriptors if ".table" in each.readlink().name}):
        raise RuntimeError("the server has no table file open, so the canary cannot be broken")
    return found


async def _play(
    clients: Clients, port: int, phases: Mapping[str, Callable[[], object]], rate: int, seconds: float
) -> list[list[str]]:
    """The load never pauses, so each fault meets requests in flight."""
    load = asyncio.create_task(clients.open_loop(rate, seconds * len(phases)))
    loop, opened = asyncio.get_running_loop(), []
    start = loop.time()
    for number, begin in enumerate(phases.values(), 1):
        await asyncio.to_thread(begin)
        await asyncio.sleep(start + number * seconds - loop.time())
        opened.append(await asyncio.to_thread(_open_breakers, port))
    await load
    outcomes, size, rows = sorted(await clients.settle(), key=lambda each: each.due), int(rate * seconds), []
    for number, phase in enumerate(phases):
        own = outcomes[number * size : (number + 1) * size]
        noted = [f"{sum(note in each.version for each in own):,}" for note in NOTES]
        rows.append([phase, *counts(own), *noted, f"{percentile_ms(own, RIGHT, 99):.1f}", opened[number]])
    return rows


def _write_features(redis: RedisServer, batches: Sequence[Batch]) -> None:
    records = (orjson.dumps({"inputs": {"history": batch["history"][0].tolist()}}) for batch in batches)
    redis.client.mset(
        {key_of("ranker", "features", str(user), None, None): each for user, each in enumerate(records)}
    )


def _overwrite(contents: Mapping[Path, bytes]) -> None:
    """In place, as a failing disk would."""
    for path, content in contents.items():
        with path.open("r+b") as file:
            file.write(content)


def _open_breakers(port: int) -> str:
    with urllib.request.urlopen(f"http://127.0.0.1:{port}/metrics") as reply:
        families = text_string_to_metric_families(reply.read().decode())
    samples = next(each for each in families if each.name == "tensorsmith_breaker_open").samples
    return ", ".join(each.labels["kind"] for each in samples if each.value) or "none"


if __name__ == "__main__":
    main()
