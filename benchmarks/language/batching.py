"""Requests of mixed lengths, all waiting at the start: continuous batching against genai's static batches."""

from __future__ import annotations

import statistics
from dataclasses import dataclass
from functools import partial

import numpy as np

from benchmarks.harness import print_table
from benchmarks.language import ours
from benchmarks.language.contender import Contender
from benchmarks.language.options import parser_for
from benchmarks.language.peers.prepare import Peers
from benchmarks.language.rounds import Prompts, ratio, take_turns


@dataclass(frozen=True)
class Work:
    prompt_tokens: list[int]
    """In rising order, which spares a static batch most of its padding. Output lengths are not known ahead."""
    new_tokens: list[int]


def mixed_work(requests: int, prompt_tokens: list[int], new_tokens: list[int]) -> Work:
    """Lengths are log-uniform between their two bounds: many short ones, and a few long."""
    random = np.random.default_rng(0)
    prompts, outputs = (
        random.permutation(np.geomspace(least, most, requests).round().astype(int)).tolist()
        for least, most in (prompt_tokens, new_tokens)
    )
    return Work(sorted(prompts), outputs)


def continuous(engine: ours.Ours, work: Work, prompts: Prompts) -> float:
    timing = engine.generate(prompts.draw(work.prompt_tokens), work.new_tokens)
    return timing.first + timing.rest


def static(engine: Contender, size: int, work: Work, prompts: Prompts) -> float:
    """Each batch runs until its longest output is done."""
    drawn, seconds = prompts.draw(work.prompt_tokens), 0.0
    for first in range(0, len(drawn), size):
        timing = engine.generate(drawn[first : first + size], max(work.new_tokens[first : first + size]))
        seconds += timing.first + timing.rest
    return seconds


def main() -> None:
    parser = parser_for(__doc__)
    parser.add_argument("--requests", type=int, default=64)
    parser.add_argument("--prompt-tokens", type=int, nargs=2, default=[32, 512], metavar=("LEAST", "MOST"))
    parser.add_argument("--new-tokens", type=int, nargs=2, default=[16, 256], metavar=("LEAST", "MOST"))
    parser.add_argument(
        "--batch-sizes", type=int, nargs="+", default=[1, 4, 8, 16], help="genai's best is raced"
    )
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    work = mixed_work(options.requests, options.prompt_tokens, options.new_tokens)
    artifact = options.artifact or ours.compile_recipe(options.model)

    with Peers(options.peers, options.model).genai(pruned=True) as genai, ours.start(artifact) as engine:
        best = options.batch_sizes[0]
        if len(options.batch_sizes) > 1:
            trials = {size: static(genai, size, work, Prompts(seed=1)) for size in options.batch_sizes}
            print("genai by batch size:", ", ".join(f"{size}: {each:.1f} s" for size, each in trials.items()))
            best = min(trials, key=trials.__getitem__)
        turns = {
            ours.NAME: partial(continuous, engine, work),
            f"genai int4, prune_lm_head, batches of {best}": partial(static, genai, best, work),
        }
        results = take_turns(turns, options.rounds)
        stats = engine.engine.stats()

    table = [
        [
            name,
            f"{statistics.median(seconds):.1f}",
            f"{sum(work.new_tokens) / statistics.median(seconds):.0f}",
            "" if name == ours.NAME else ratio(seconds, results[ours.NAME]),
        ]
        for name, seconds in results.items()
    ]
    print_table(["Engine", "Seconds", "New tokens/s", "Our lead"], table)
    print(f"{options.requests} requests, {sum(work.prompt_tokens)} prompt tokens, {sum(work.new_tokens)} new")
    print(
        f"KV memory in use that holds no token: {stats['kv_waste']:.1%}. At most {stats['blocks_peak']} blocks, "
        f"{stats['preemptions']} preemptions, {stats['cached_tokens']} tokens from the prefix cache"
    )


if __name__ == "__main__":
    main()
