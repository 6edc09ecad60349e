"""The ranker's artifact replaced in every way, by good ones and by a bad one, under 64 concurrent requests.

Each answer is checked against the artifact that its reply names. Run `recipes/ranker/train.py` first.
"""

from __future__ import annotations

import argparse
import asyncio
import gc
import json
import os
import secrets
import shutil
import signal
import tempfile
import time
from collections.abc import Callable
from contextlib import closing
from http.client import HTTPConnection
from pathlib import Path

import uvloop
import yaml

from benchmarks.harness import print_table
from benchmarks.serving import work
from benchmarks.serving.clients import RIGHT, Clients, counts, percentile_ms
from tensorsmith.artifact.manifest import read_manifest

REQUESTS = 500

Step = tuple[str, Callable[[], object], str]
"""Its title, what it does, and the version that must then answer."""


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--artifacts", type=Path, nargs=2, help="two rankers, if they are compiled already")
    parser.add_argument("--seconds", type=float, default=5, help="of load for each step")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        root, key = Path(name), secrets.token_hex()
        pair = [root / "first", root / "second"]
        for number, recipe in enumerate((work.RECIPE / "recipe.yaml", _other_recipe(root))):
            if options.artifacts:
                shutil.copytree(options.artifacts[number], pair[number])
            else:
                work.compile_ranker(pair[number], recipe)
        batches = work.held_out_batches(pair[0], REQUESTS, 1)
        bodies = [work.infer_body(number, batch) for number, batch in enumerate(batches)]
        answers = {read_manifest(each).id: work.answers_of(each, batches) for each in pair}
        (root / "serve.yaml").write_text("admin: {folder: .}")
        shutil.copytree(pair[0], root / "live")
        # A collection over all the outcomes would pass for the server's own pause.
        gc.disable()
        with work.serve(root / "live", "--config", str(root / "serve.yaml"), key=key) as server:
            clients = Clients(server.port, bodies, answers, key)
            uvloop.run(_run(clients, _steps(root, server, key), options.seconds))


def _other_recipe(root: Path) -> Path:
    """The same model with wider tables, which gives other answers."""
    path = shutil.copytree(work.RECIPE, root / "recipe") / "recipe.yaml"
    recipe = yaml.safe_load(path.read_text())
    recipe["passes"]["quantize_tables"]["default"] = "int8"
    path.write_text(yaml.safe_dump(recipe, sort_keys=False))
    return path


def _steps(root: Path, server: work.Served, key: str) -> list[Step]:
    first, second = (read_manifest(root / name).id for name in ("first", "second"))
    live, broken = root / "live", shutil.copytree(root / "first", root / "broken")
    largest = max((broken / "cpu").iterdir(), key=lambda path: path.stat().st_size)
    os.truncate(largest, largest.stat().st_size // 2)

    def rename(source: str) -> None:
        staged = shutil.copytree(root / source, root / "staged")
        live.rename(root / "old")
        staged.rename(live)
        shutil.rmtree(root / "old")

    def copy_over(source: str) -> None:
        shutil.copytree(root / source, live, dirs_exist_ok=True)

    def load(source: str, status: int) -> None:
        with closing(HTTPConnection("127.0.0.1", server.port)) as connection:
            body, headers = json.dumps({"parameters": {"path": source}}), {"Authorization": f"Bearer {key}"}
            connection.request("POST", "/v2/repository/models/ranker/load", body, headers)
            if (reply := connection.getresponse()).status != status:
                raise RuntimeError(f"loading {source} gave {reply.status}: {reply.read().decode()}")

    return [
        ("Nothing", lambda: None, first),
        ("SIGHUP", lambda: os.kill(server.pid, signal.SIGHUP), first),
        ("Files copied over the folder", lambda: copy_over("second"), second),
        ("A damaged one renamed into place", lambda: rename("broken"), second),
        ("A good one renamed into place", lambda: rename("first"), first),
        ("The admin route", lambda: load("second", 200), second),
        ("The admin route, a damaged one", lambda: load("broken", 400), second),
    ]


async def _run(clients: Clients, steps: list[Step], seconds: float) -> None:
    rows, faults = [], []
    for title, act, version in steps:
        clients.keep(64)
        await asyncio.sleep(0.2)
        started = time.perf_counter()
        await asyncio.gather(asyncio.to_thread(act), asyncio.sleep(seconds))
        outcomes = await clients.settle()
        old = [each.due for each in outcomes if each.version != version]
        taken = f"{max(old) - started:.2f}" if old else "no change"
        rows.append(
            [
                title,
                *counts(outcomes),
                *(f"{percentile_ms(outcomes, RIGHT, p):.1f}" for p in (99, 100)),
                taken,
            ]
        )
        if outcomes[-1].version != version or any(each.kind != RIGHT for each in outcomes):
            faults.append(title)
    print_table(
        ["Change", "Right", "503", "Wrong", "Failed", "p99, ms", "Slowest, ms", "In service after, s"], rows
    )
    if faults:
        raise SystemExit(f"a request failed, or the wrong artifact served, in: {'; '.join(faults)}")


if __name__ == "__main__":
    main()
