"""Compares the servers of several built checkouts on the ranker, with no section set.

Run `recipes/ranker/train.py` first.
"""

from __future__ import annotations

import argparse
import statistics
from collections import defaultdict
from contextlib import ExitStack, chdir
from pathlib import Path

from benchmarks.harness import print_table
from benchmarks.serving import work
from benchmarks.serving.wrk import drive, require_wrk

REQUESTS, CONNECTIONS = 2000, 64


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("artifact", type=Path, help="the ranker, which each of them can load")
    parser.add_argument("checkouts", type=Path, nargs="+")
    parser.add_argument("--seconds", type=int, default=1, help="of each round")
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()
    require_wrk()
    artifact = options.artifact.absolute()
    batches = work.held_out_batches(artifact, REQUESTS, 1)
    answers = [each.item() for each in work.answers_of(artifact, batches)]
    bodies = [work.infer_body(number, batch) for number, batch in enumerate(batches)]
    urls, rates = {}, defaultdict(list)
    with ExitStack() as servers:
        for checkout in options.checkouts:
            # Python takes the package from the current folder.
            with chdir(checkout):
                port = servers.enter_context(work.serve(artifact, "--threads", "1")).port
            urls[checkout] = f"http://127.0.0.1:{port}{work.INFER}"
        for _ in range(options.rounds):
            for checkout, url in urls.items():
                rates[checkout].append(drive(url, bodies, answers, CONNECTIONS, options.seconds).rate)
    print_table(
        ["Checkout", "Requests a second, median", "Over the rounds"],
        [
            [checkout, f"{statistics.median(own):,.0f}", f"{min(own):,.0f} to {max(own):,.0f}"]
            for checkout, own in rates.items()
        ],
    )


if __name__ == "__main__":
    main()
