"""64 concurrent one-row requests to the ranker: our server, PyTorch behind FastAPI, and Triton over our engine.

Run `recipes/ranker/train.py` first, and `make test-triton` to have Triton take part.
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
from benchmarks.serving import torch_peer, triton, work
from benchmarks.serving.wrk import Round, drive, require_wrk

REQUESTS = 2000
OURS = "tensorsmith serve"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--artifact", type=Path, help="the ranker, if it is compiled already")
    parser.add_argument("--connections", type=int, default=64)
    parser.add_argument("--seconds", type=int, default=5, help="of each round")
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()
    require_wrk()
    with tempfile.TemporaryDirectory() as name, ExitStack() as servers:
        artifact = options.artifact or work.compile_ranker(Path(name, "ranker"))
        contenders = _start(artifact, options.connections, servers)
        rounds: dict[str, list[Round]] = {name: [] for name in contenders}
        for run in contenders.values():
            run(2)
        for _ in range(options.rounds):
            for contender, run in contenders.items():
                # The one before is still answering what it was last sent.
                time.sleep(SETTLE_SECONDS)
                rounds[contender].append(run(options.seconds))

    medians = {
        name: Round(
            *(statistics.median(getattr(each, key) for each in own) for key in ("rate", "p50_ms", "p99_ms"))
        )
        for name, own in rounds.items()
    }
    ours = medians[OURS]
    print_table(
        ["Server", "Requests a second", "p50, ms", "p99, ms", "Our rate, times this", "Our p99, as a share"],
        [
            [
                name,
                f"{each.rate:,.0f}",
                f"{each.p50_ms:.2f}",
                f"{each.p99_ms:.2f}",
                f"{ours.rate / each.rate:.2f}",
                f"{ours.p99_ms / each.p99_ms:.2f}",
            ]
            for name, each in medians.items()
        ],
    )
    if not triton.is_installed():
        print(f"Triton took no part, since {triton.MISSING}")


def _start(artifact: Path, connections: int, servers: ExitStack) -> dict[str, Callable[[int], Round]]:
    """Each contender's round of so many seconds. All get the same rows, each in its own form."""
    batches = work.held_out_batches(artifact, REQUESTS, 1)
    answers = [each.item() for each in work.answers_of(artifact, batches)]

    def infer(port: int, *, wrap: bool = False) -> Callable[[int], Round]:
        bodies = [work.infer_body(number, batch, wrap=wrap) for number, batch in enumerate(batches)]
        return partial(drive, f"http://127.0.0.1:{port}{work.INFER}", bodies, answers, connections)

    contenders = {OURS: infer(servers.enter_context(work.serve(artifact)).port)}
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
        contenders[f"PyTorch, FastAPI, {route}"] = partial(drive, url, bodies, logits, connections)
    for wrap, batcher in ((False, "ours"), (True, "Triton's")) if triton.is_installed() else ():
        server = servers.enter_context(triton.serve_artifact(artifact, wrap=wrap))
        contenders[f"Triton, Python backend, batcher {batcher}"] = infer(server.port, wrap=wrap)
    return contenders


if __name__ == "__main__":
    main()
