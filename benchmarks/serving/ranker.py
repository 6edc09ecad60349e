"""64 concurrent one-row requests to the ranker: our server, PyTorch behind FastAPI, and uvicorn doing nothing.

Run `recipes/ranker/train.py` first.
"""

from __future__ import annotations

import argparse
import statistics
import tempfile
import time
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from pathlib import Path

import torch

from benchmarks.harness import SETTLE_SECONDS, print_table
from benchmarks.serving import torch_peer, work
from benchmarks.serving.wrk import Round, drive, require_wrk

REQUESTS = 2000
OURS = "tensorsmith serve"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--artifact", type=Path, help="the ranker, if it is compiled already")
    parser.add_argument("--connections", type=int, default=64)
    parser.add_argument("--seconds", type=int, default=10, help="of each round")
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    require_wrk()
    with tempfile.TemporaryDirectory() as name, ExitStack() as servers:
        artifact = options.artifact or work.compile_ranker(Path(name, "ranker"))
        contenders = _start(artifact, servers)
        rounds: dict[str, list[Round]] = {name: [] for name in contenders}
        # These rounds also warm each server up.
        alone = {name: run(1, 1).p50_ms for name, run in contenders.items()}
        for _ in range(options.rounds):
            for contender, run in contenders.items():
                rounds[contender].append(last := run(options.connections, options.seconds))
                # It is still answering what it was last sent.
                time.sleep(max(SETTLE_SECONDS, 1.5 * last.p99_ms / 1000))

    medians = {
        name: Round(
            *(statistics.median(getattr(each, key) for each in own) for key in ("rate", "p50_ms", "p99_ms"))
        )
        for name, own in rounds.items()
    }
    ours = medians[OURS]
    print_table(
        [
            "Server",
            "Requests a second",
            "p50, ms",
            "p99, ms",
            "Our rate, times this",
            "Our p99, as a share",
            "p50 alone, ms",
        ],
        [
            [
                name,
                f"{each.rate:,.0f}",
                f"{each.p50_ms:.2f}",
                f"{each.p99_ms:.2f}",
                f"{ours.rate / each.rate:.2f}",
                f"{ours.p99_ms / each.p99_ms:.2f}",
                f"{alone[name]:.2f}",
            ]
            for name, each in medians.items()
        ],
    )


def _start(artifact: Path, servers: ExitStack) -> dict[str, Callable[[int, int], Round]]:
    """Each contender's round of so many connections and seconds. All get the same rows, each in its own form."""
    batches = work.held_out_batches(artifact, REQUESTS, 1)
    answers = [each.item() for each in work.answers_of(artifact, batches)]
    bodies = [work.infer_body(number, batch) for number, batch in enumerate(batches)]
    url = f"http://127.0.0.1:{servers.enter_context(work.serve(artifact)).port}{work.INFER}"
    contenders: dict[str, Callable[[int, int], Round]] = {OURS: partial(drive, url, bodies, answers)}
    model, port = torch_peer.load_ranker(), servers.enter_context(torch_peer.serve_peer())
    with torch.inference_mode():
        logits = [
            model(**{name: torch.from_numpy(v) for name, v in batch.items()}).item() for batch in batches
        ]
    bodies = [
        work.compact({"id": str(number), **{name: array.tolist() for name, array in batch.items()}})
        for number, batch in enumerate(batches)
    ]
    for route, path in torch_peer.ROUTES.items():
        url = f"http://127.0.0.1:{port}{path}"
        contenders[f"PyTorch, FastAPI, {route}"] = partial(drive, url, bodies, logits)
    idle = f"http://127.0.0.1:{port}{torch_peer.NOTHING}"
    contenders["uvicorn, a fixed reply and no model"] = partial(drive, idle, bodies[:1], [0.0])
    return contenders


if __name__ == "__main__":
    main()
