"""A seeded simulation of one segment, to which a new head comes once the bandit has settled."""

from __future__ import annotations

import argparse
import random
from collections import deque

import numpy as np

from benchmarks.harness import print_table
from tensorsmith.serving.traffic.bandit import Segment
from tensorsmith.signature import Array

RATES = {"routed": 0.10, "second": 0.08, "third": 0.05, "fourth": 0.02}
NEW_RATES = (0.15, 0.12, 0.11, 0.08)
FLOOR = 0.02
BEFORE, AFTER = 10_000, 30_000
DELAY = 500
"""The requests that pass before a click arrives."""
WINDOW = 1000


def simulate(new_rate: float, seed: int) -> Array:
    """For each head, its share of every `WINDOW` requests in a row since the new one came, which is last."""
    segment, bandit, users = Segment(), random.Random(seed), random.Random(f"users {seed}")
    rates, served = RATES | {"new": new_rate}, []
    clicks: deque[tuple[int, str]] = deque()
    for now in range(BEFORE + AFTER):
        while clicks and clicks[0][0] <= now:
            segment.rewarded(clicks.popleft()[1], 1)
        served.append(head := segment.choose(list(RATES if now < BEFORE else rates), "routed", FLOOR, bandit))
        segment.served(head)
        if users.random() < rates[head]:
            clicks.append((now + DELAY, head))
    totals = np.cumsum(np.array(served[BEFORE - 1 :]) == np.array(list(rates))[:, None], 1)
    shares: Array = (totals[:, WINDOW:] - totals[:, :-WINDOW]) / WINDOW
    return shares


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=10)
    options, rows = parser.parse_args(), []
    for rate in NEW_RATES:
        shares = np.stack([simulate(rate, seed) for seed in range(options.seeds)])
        new = shares[:, -1]
        settled = [np.flatnonzero(np.append(True, each <= 0.5))[-1] + WINDOW for each in new]
        rows.append(
            [
                f"{rate:.0%}",
                f"{np.median(new[:, -1]):.1%}",
                f"{new[:, -1].min():.1%} to {new[:, -1].max():.1%}",
                f"{np.median(settled):,.0f}" if np.median(settled) <= AFTER else "never",
                f"{shares[:, :, ::WINDOW].mean(2).min():.2%}",
                f"{shares.min():.1%}",
            ]
        )
    header = ["New head's click rate", "Its last share, median", "Over seeds", "Holds a majority after"]
    print_table([*header, "Least share of any head", f"In any {WINDOW:,} requests"], rows)


if __name__ == "__main__":
    main()
