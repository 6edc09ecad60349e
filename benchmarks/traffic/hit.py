"""What a result-cache hit in the process adds to an empty request. Run `recipes/ranker/train.py` first."""

from __future__ import annotations

import argparse
import gc
import statistics
import tempfile
from collections.abc import Mapping
from pathlib import Path

import orjson
import uvloop

from benchmarks.harness import print_table
from benchmarks.serving import work
from benchmarks.traffic import wire

EMPTY = b"GET /v2/health/live HTTP/1.1\r\nhost: localhost\r\n\r\n"
TURNS, REPEATS = 40, 50
NEW_ID = "########"
"""Replaced in each request, so that no two have the same bytes."""


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--artifact", type=Path, help="the ranker, if it is compiled already")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        artifact = options.artifact or work.compile_ranker(Path(folder, "ranker"))
        requests = {"Empty": EMPTY}
        for rows in (1, 50):
            (batch,) = work.held_out_batches(artifact, 1, rows)
            body = wire.infer_body(batch, user=7, scene="feed")
            named = orjson.dumps(orjson.loads(body) | {"id": NEW_ID})
            history = batch.pop("history")[0].tolist()
            lacking = wire.infer_body(batch, user=7, scene="feed")
            for how, each in (
                ("", body),
                (", history from features", lacking),
                (", a new id each time", named),
            ):
                requests[f"A hit on a batch of {rows}{how}"] = wire.post(work.INFER, each)
        features = orjson.dumps({"user": 7, "scene": "feed", "inputs": {"history": history}})
        with wire.serve(artifact, {"cache": {"features": True, "results": True}}) as served:
            gc.disable()
            times = uvloop.run(
                _in_turn(served.port, wire.post("/v2/models/ranker/features", features), requests)
            )
    medians = {name: 1000 * statistics.median(each) for name, each in times.items()}
    print_table(
        ["Request", "Bytes", "p50, ms", "Beyond an empty one, ms"],
        [
            [name, f"{len(requests[name]):,}", f"{median:.3f}", f"{median - medians['Empty']:.3f}"]
            for name, median in medians.items()
        ],
    )


async def _in_turn(port: int, first: bytes, requests: Mapping[str, bytes]) -> dict[str, list[float]]:
    line = await wire.Line.to(port)
    times: dict[str, list[float]] = {name: [] for name in requests}
    for request in (first, *requests.values()):
        await line.ask(request)
    for _ in range(TURNS):
        for name, request in requests.items():
            for _ in range(REPEATS):
                seconds, body = await line.ask(request.replace(NEW_ID.encode(), b"%08d" % len(times[name])))
                if request is not EMPTY and b'"cache":"hit"' not in body:
                    raise RuntimeError(f"not every reply was a hit: {name}")
                times[name].append(seconds)
    line.close()
    return times


if __name__ == "__main__":
    main()
