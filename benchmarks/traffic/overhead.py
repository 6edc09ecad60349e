"""What a result-cache hit adds to an empty request, and what each section of `serve.yaml` costs under load.

Run `recipes/ranker/train.py` first.
"""

from __future__ import annotations

import argparse
import gc
import statistics
import tempfile
import time
from collections import defaultdict
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, chdir
from pathlib import Path

import orjson
import uvloop

from benchmarks.harness import print_table
from benchmarks.serving import work
from benchmarks.serving.wrk import drive, require_wrk
from benchmarks.traffic import wire

EMPTY = b"GET /v2/health/live HTTP/1.1\r\nhost: localhost\r\n\r\n"
TURNS, REPEATS = 20, 200
REQUESTS, CONNECTIONS = 2000, 64
PLAIN = "No section"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=["hit", "sections"])
    parser.add_argument("--artifact", type=Path, help="the ranker, if it is compiled already")
    parser.add_argument("--seconds", type=int, default=1, help="of each round of load")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument(
        "--checkouts",
        type=Path,
        nargs="+",
        help="compare the servers of these built checkouts, with no section",
    )
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder, ExitStack() as servers:
        artifact = (options.artifact or work.compile_ranker(Path(folder, "ranker"))).absolute()
        if options.part == "hit":
            _time_hits(artifact)
            return
        require_wrk()
        ports = {}
        for checkout in options.checkouts or ():
            with chdir(checkout):
                ports[checkout.name] = servers.enter_context(work.serve(artifact)).port
        for name, config in () if ports else _sections(artifact).items():
            ports[name] = servers.enter_context(wire.serve(artifact, config)).port
        _time_load(artifact, ports, options.rounds, options.seconds)


def _time_hits(artifact: Path) -> None:
    requests = {"Empty": EMPTY}
    for rows in (1, 10, 50):
        (batch,) = work.held_out_batches(artifact, 1, rows)
        requests[f"A hit, batch {rows}"] = wire.post(work.INFER, wire.infer_body(batch, user=7, scene="feed"))
        history = batch.pop("history")[0].tolist()
        lacking = wire.infer_body(batch, user=7, scene="feed")
        requests[f"A hit, batch {rows}, history from features"] = wire.post(work.INFER, lacking)
    features = orjson.dumps({"user": 7, "scene": "feed", "inputs": {"history": history}})
    with wire.serve(artifact, {"cache": {"features": True, "results": True}}) as served:
        gc.disable()
        times = uvloop.run(_in_turn(served.port, wire.post("/v2/models/ranker/features", features), requests))
    medians = {name: 1000 * statistics.median(each) for name, each in times.items()}
    print_table(
        ["Request", "Bytes", "p50, ms", "Beyond an empty one, ms"],
        [
            [name, f"{len(requests[name]):,}", f"{median:.3f}", f"{median - medians['Empty']:.3f}"]
            for name, median in medians.items()
        ],
    )


async def _in_turn(port: int, first: bytes, requests: Mapping[str, bytes]) -> dict[str, list[float]]:
    line, times = await wire.Line.to(port), defaultdict(list)
    for request in (first, *requests.values()):
        await line.ask(request)
    for _ in range(TURNS):
        for name, request in requests.items():
            replies = [await line.ask(request) for _ in range(REPEATS)]
            if request is not EMPTY and not all(b'"cache":"hit"' in body for _, body in replies):
                raise RuntimeError(f"not every reply was a hit: {name}")
            times[name] += [seconds for seconds, _ in replies]
    line.close()
    return times


def _sections(artifact: Path) -> dict[str, Mapping[str, object]]:
    return {
        PLAIN: {},
        "`circuit_breaker`": {"circuit_breaker": True},
        "`canary`, taking no user": {"canary": {"artifact": artifact, "percent": 0}},
        "`cache.results`, all hits": {"cache": {"results": True}},
        # A result is gone long before its request comes round again.
        "`cache.results`, all misses": {"cache": {"results": {"memory": "64KiB"}}},
    }


def _time_load(artifact: Path, ports: Mapping[str, int], rounds: int, seconds: int) -> None:
    batches = work.held_out_batches(artifact, REQUESTS, 1)
    answers: Sequence[float] = [each.item() for each in work.answers_of(artifact, batches)]
    bodies = [work.infer_body(number, batch) for number, batch in enumerate(batches)]
    rates = defaultdict(list)
    for _ in range(rounds):
        for name, port in ports.items():
            time.sleep(0.1)
            url = f"http://127.0.0.1:{port}{work.INFER}"
            rates[name].append(drive(url, bodies, answers, CONNECTIONS, seconds).rate)
    medians = {name: statistics.median(each) for name, each in rates.items()}
    first = next(iter(medians.values()))
    print_table(
        ["Server", "Requests a second", "Over the rounds", "Times the first"],
        [
            [
                name,
                f"{rate:,.0f}",
                f"{min(rates[name]):,.0f} to {max(rates[name]):,.0f}",
                f"{rate / first:.2f}",
            ]
            for name, rate in medians.items()
        ],
    )


if __name__ == "__main__":
    main()
