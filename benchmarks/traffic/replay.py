"""Replays MovieLens in time order through the routed ranker, on our server and on PyTorch's.

Run `recipes/routed-ranker/train.py` first. Every answer of ours is checked against the engine alone.
"""

from __future__ import annotations

import argparse
import asyncio
import gc
import tempfile
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import cache, partial
from pathlib import Path

import numpy as np
import orjson
import uvloop

import tensorsmith
from benchmarks.harness import print_table
from benchmarks.serving import work
from benchmarks.serving.torch_peer import serve_peer
from benchmarks.traffic import movielens, wire
from benchmarks.traffic.movielens import CANDIDATES, COLD_HISTORY, Feed, Write
from tensorsmith.signature import Array

RECIPE = work.RECIPE.parent / "routed-ranker" / "recipe.yaml"
MODEL = "/v2/models/routed-ranker"
OURS, PEER = "tensorsmith", "PyTorch"
TURN = 2500
"""The events that each server plays before the next does, so that a drift in the machine's speed falls on all."""


@dataclass
class Contender:
    port: int
    requests: list[bytes]
    """One for each event."""
    replies: dict[int, tuple[float, bytes]] = field(default_factory=dict)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--artifact", type=Path, help="the routed ranker, if it is compiled already")
    parser.add_argument("--period", type=int, default=300, help="seconds between the feature job's runs")
    parser.add_argument("--ratings", type=int, default=10**6, help="replay only the latest so many")
    parser.add_argument("--connections", type=int, default=1, help="each user keeps to one of them")
    parser.add_argument("--hits-only", action="store_true", help="start no other server, and time nothing")
    options = parser.parse_args()
    events = movielens.latest(list(movielens.events(options.period)), options.ratings)
    feeds = {place: each for place, each in enumerate(events) if isinstance(each, Feed)}
    with tempfile.TemporaryDirectory() as folder, ExitStack() as servers:
        artifact = options.artifact or work.compile_ranker(Path(folder, "routed"), RECIPE)
        contenders = _start(artifact, events, servers, alone=options.hits_only)
        gc.disable()
        uvloop.run(_play(list(contenders.values()), events, options.connections))
        with tensorsmith.load(artifact, threads=1) as engine:
            answer = cache(partial(_answer, engine))
            expected = np.stack([answer(each) for each in feeds.values()])
    _print_hits(contenders[OURS], feeds)
    for name, each in contenders.items():
        found = np.array([orjson.loads(each.replies[place][1])["outputs"][0]["data"] for place in feeds])
        cosine = np.vdot(found, expected) / np.linalg.norm(found) / np.linalg.norm(expected)
        gap = np.abs(found - expected).max()
        print(f"{name}, against our engine alone: cosine {cosine:.5f}, largest difference {gap:.2g}")
        if cosine < 0.99 or (name.startswith(OURS) and gap > work.TOLERANCE):
            raise SystemExit(f"{name} gave wrong answers")
    if not options.hits_only:
        _print_latency(contenders, feeds)


def _start(
    artifact: Path, events: Sequence[Feed | Write], servers: ExitStack, *, alone: bool
) -> dict[str, Contender]:
    def encode(features: str, feed: Callable[[Feed], bytes]) -> list[bytes]:
        once = cache(feed)
        return [once(each) if isinstance(each, Feed) else _write(features, each) for each in events]

    def ours(feed: Feed) -> bytes:
        return wire.post(f"{MODEL}/infer", wire.infer_body(feed.inputs, user=feed.user, scene="feed"))

    def theirs(route: str, feed: Feed) -> bytes:
        return wire.post(
            f"/{route}/{feed.user}", orjson.dumps({k: v.tolist() for k, v in feed.inputs.items()})
        )

    def start(*, results: bool = True, threads: int | None = 1) -> Contender:
        """One thread is what PyTorch gets, and leaves the client a core."""
        config = {
            "threads": threads,
            "cache": {"features": True, "results": results, "cold_start": "cold.json"},
        }
        return Contender(
            servers.enter_context(wire.serve(artifact, config, {"history": COLD_HISTORY})).port, requests
        )

    requests = encode(f"{MODEL}/features", ours)
    contenders = {OURS: start()}
    if not alone:
        contenders[f"{OURS}, no result cache"] = start(results=False)
        contenders[f"{OURS}, a thread for each core"] = start(threads=None)
        port = servers.enter_context(serve_peer("benchmarks.traffic.torch_peer"))
        for name, route in ((PEER, "computed"), (f"{PEER}, results in a dict", "cached")):
            contenders[name] = Contender(port, encode(f"/features/{route}", partial(theirs, route)))
    return contenders


def _write(path: str, write: Write) -> bytes:
    inputs = {"history": write.history} if write.history else {}
    return wire.post(path, orjson.dumps({"user": write.user, "scene": "feed", "inputs": inputs}))


async def _play(contenders: Sequence[Contender], events: Sequence[Feed | Write], connections: int) -> None:
    async def play(contender: Contender, places: list[int]) -> None:
        line = await wire.Line.to(contender.port)
        for place in places:
            contender.replies[place] = await line.ask(contender.requests[place])
        line.close()

    for first in range(0, len(events), TURN):
        lanes = defaultdict(list)
        for place, event in enumerate(events[first : first + TURN], first):
            lanes[event.user % connections].append(place)
        for contender in contenders:
            await asyncio.gather(*[play(contender, places) for places in lanes.values()])


def _answer(engine: tensorsmith.Engine, feed: Feed) -> Array:
    batch = feed.inputs | {"history": np.tile(feed.history or COLD_HISTORY, (CANDIDATES, 1))}
    return engine.run(batch, None if feed.history else [None] * CANDIDATES)["output"]


def _print_hits(ours: Contender, feeds: dict[int, Feed]) -> None:
    notes = [orjson.loads(ours.replies[place][1])["parameters"] for place in feeds]
    seen = Counter(key if key != "cache" else value for each in notes for key, value in each.items())
    levels = [
        ("Features", len(notes), seen["features"]),
        ("Results", len(notes), seen["hit"]),
        ("Cold start", len(notes) - seen["features"], seen["cold_start"]),
    ]
    print_table(
        ["Level", "Lookups", "Hit rate", "Hits, as a share of all requests"],
        [
            [name, f"{count:,}", f"{hits / max(1, count):.1%}", f"{hits / len(notes):.1%}"]
            for name, count, hits in levels
        ],
    )


def _print_latency(contenders: dict[str, Contender], feeds: dict[int, Feed]) -> None:
    marks = {
        name: 1000 * np.percentile([each.replies[place][0] for place in feeds], [50, 99])
        for name, each in contenders.items()
    }
    print_table(
        ["Server", "p50, ms", "p99, ms", "Our p99 is lower by"],
        [
            [name, f"{p50:.3f}", f"{p99:.3f}", "" if name == OURS else f"{1 - marks[OURS][1] / p99:.0%}"]
            for name, (p50, p99) in marks.items()
        ],
    )


if __name__ == "__main__":
    main()
