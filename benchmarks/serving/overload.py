"""The ranker under five times the load that it can hold, in an open loop, and how soon it recovers.

A request has many rows, in JSON, since a small machine cannot also send five times as many one-row requests as the
server answers. Run `recipes/ranker/train.py` first.
"""

from __future__ import annotations

import argparse
import asyncio
import gc
import resource
import tempfile
import time
from pathlib import Path

import uvloop

from benchmarks.harness import print_table
from benchmarks.serving import work
from benchmarks.serving.clients import FAILED, RIGHT, SHED, WRONG, Clients, Outcome, counts, percentile_ms
from tensorsmith.artifact.manifest import read_manifest
from tensorsmith.units import format_bytes

REQUESTS = 64
CALM = 0.25
"""The load before and after, as a share of what it can hold."""
CALM_SECONDS = 4
WINDOW = 0.1


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--artifact", type=Path, help="the ranker, if it is compiled already")
    parser.add_argument("--rows", type=int, default=128, help="in a request")
    parser.add_argument("--times", type=float, default=5)
    parser.add_argument("--seconds", type=int, default=60)
    options = parser.parse_args()
    most_files = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    with tempfile.TemporaryDirectory() as name:
        artifact = options.artifact or work.compile_ranker(Path(name, "ranker"))
        batches = work.held_out_batches(artifact, REQUESTS, options.rows)
        bodies = [work.infer_body(number, batch) for number, batch in enumerate(batches)]
        answers = {read_manifest(artifact).id: work.answers_of(artifact, batches)}
        # A collection over all the outcomes would stall the schedule.
        gc.disable()
        # The other core makes the load.
        with work.serve(artifact, "--threads", "1") as server:
            uvloop.run(_run(server, Clients(server.port, bodies, answers), options.times, options.seconds))


async def _run(server: work.Served, clients: Clients, times: float, seconds: int) -> None:
    for span in (0.5, 2):
        clients.keep(64)
        await asyncio.sleep(span)
        capacity = sum(each.kind == RIGHT for each in await clients.settle()) / span
    await clients.open_loop(CALM * capacity, CALM_SECONDS)
    before, memory = await clients.settle(), [server.resident_bytes()]
    started = time.perf_counter()
    flood = asyncio.create_task(clients.open_loop(times * capacity, seconds))
    for _ in range(6):
        await asyncio.sleep(seconds / 6 - 0.01)
        memory.append(server.resident_bytes())
    await flood
    ended = time.perf_counter()
    await clients.open_loop(CALM * capacity, CALM_SECONDS)
    outcomes = await clients.settle()
    during, after = (
        [each for each in outcomes if each.due < ended],
        [each for each in outcomes if each.due >= ended],
    )

    # Normal is a tenth of a second in which all is answered, at a median within the p99 from before.
    windows: dict[int, list[Outcome]] = {}
    for each in after:
        windows.setdefault(int((each.due - ended) / WINDOW), []).append(each)
    usual = percentile_ms(before, RIGHT, 99)
    abnormal = [
        number + 1
        for number, own in windows.items()
        if any(each.kind != RIGHT for each in own) or percentile_ms(own, RIGHT, 50) > usual
    ]
    recovery = WINDOW * max(abnormal, default=0)
    phases = {
        "Before": before,
        "Overload": during,
        "The first 2 s after": [each for each in after if each.due < ended + 2],
        "From then on": [each for each in after if each.due >= ended + 2],
    }
    print_table(
        ["Phase", "Right", "503", "Wrong", "Failed", "p50, ms", "p99, ms", "p99 of a 503, ms"],
        [
            [
                phase,
                *counts(own),
                *(f"{percentile_ms(own, *of):.1f}" for of in ((RIGHT, 50), (RIGHT, 99), (SHED, 99))),
            ]
            for phase, own in phases.items()
        ],
    )
    offered = len(during) / (ended - started)
    print(
        f"It holds {capacity:,.0f} requests a second, and was sent {offered:,.0f}: {offered / capacity:.1f} times"
    )
    print(f"Connections: {clients.connections:,}")
    print(f"Memory before, and after each sixth of the overload: {', '.join(map(format_bytes, memory))}")
    print(f"Normal latency again after {recovery:.1f} s")
    if any(each.kind in (WRONG, FAILED) for each in before + outcomes):
        raise SystemExit("some requests got neither a right answer nor a 503")


if __name__ == "__main__":
    main()
