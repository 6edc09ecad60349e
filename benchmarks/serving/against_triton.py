"""64 concurrent one-row requests to the ranker: our server against Triton's Python backend, in several settings.

Run `recipes/ranker/train.py` and `make test-triton` first.
"""

from __future__ import annotations

import argparse
import statistics
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from benchmarks.harness import SETTLE_SECONDS, print_table
from benchmarks.serving import triton, work
from benchmarks.serving.wrk import Round, drive, require_wrk

REQUESTS = 2000
OURS = "`tensorsmith serve`"
SETTINGS: dict[str, dict[str, Any]] = {
    "Triton, as shipped": {"threads": None},
    "Triton, 1 thread": {},
    "Triton, `--wrap`, 1 thread": {"wrap": True},
    "Triton, `--wrap`, 2 instances of 1 thread": {"wrap": True, "instances": 2},
    "Triton, `--wrap`, 1 thread, 2 HTTP threads": {"wrap": True, "options": ["--http-thread-count=2"]},
}


def race(artifact: Path, connections: int, seconds: int, rounds: int) -> dict[str, list[Round]]:
    """Each round gives every server a turn, after one turn that does not count."""
    batches = work.held_out_batches(artifact, REQUESTS, 1)
    answers = [each.item() for each in work.answers_of(artifact, batches)]
    bodies = {
        wrap: [work.infer_body(number, batch, wrap=wrap) for number, batch in enumerate(batches)]
        for wrap in (False, True)
    }
    with ExitStack() as stack:
        servers = {OURS: (stack.enter_context(work.serve(artifact)).port, False)}
        for name, settings in SETTINGS.items():
            server = stack.enter_context(triton.serve_artifact(artifact, **settings))
            servers[name] = server.port, "wrap" in settings
        found: dict[str, list[Round]] = {name: [] for name in servers}
        for length in (1, *[seconds] * rounds):
            for name, (port, wrap) in servers.items():
                time.sleep(SETTLE_SECONDS)
                url = f"http://{triton.LOOPBACK}:{port}{work.INFER}"
                found[name].append(drive(url, bodies[wrap], answers, connections, length))
    return {name: own[1:] for name, own in found.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--artifact", type=Path, help="by default the ranker is compiled")
    parser.add_argument("--connections", type=int, default=64)
    parser.add_argument("--seconds", type=int, default=2, help="of a turn")
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    require_wrk()
    if not triton.is_installed():
        raise SystemExit(triton.MISSING)
    with tempfile.TemporaryDirectory() as folder:
        artifact = options.artifact or work.compile_ranker(Path(folder, "ranker"))
        found = race(artifact, options.connections, options.seconds, options.rounds)
    rates = {name: statistics.median(each.rate for each in own) for name, own in found.items()}
    rows = [
        [
            name,
            f"{rates[name]:,.0f}",
            f"{statistics.median(each.p50_ms for each in own):.1f}",
            f"{statistics.median(each.p99_ms for each in own):.1f}",
            f"{rates[OURS] / rates[name]:.2f}",
        ]
        for name, own in found.items()
    ]
    print_table(["Server", "Requests a second", "p50, ms", "p99, ms", "Our rate, times this"], rows)


if __name__ == "__main__":
    main()
