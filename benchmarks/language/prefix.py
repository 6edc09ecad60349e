"""The wait for a first token when a prompt's first 512 tokens were seen before, and when they were not."""

from __future__ import annotations

import statistics

from benchmarks.harness import print_table
from benchmarks.language import ours
from benchmarks.language.options import parser_for
from benchmarks.language.rounds import Prompts, ratio

PREFIX_TOKENS = 512


def main() -> None:
    parser = parser_for(__doc__, peers=False)
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--own-tokens", type=int, default=16, help="what each prompt adds to the prefix")
    options = parser.parse_args()
    prompts = Prompts(seed=0)
    cold: list[float] = []
    repeated: list[float] = []
    with ours.start(options.artifact or ours.compile_recipe(options.model)) as engine:
        engine.generate(prompts.draw([PREFIX_TOKENS]), 1)
        for _ in range(options.rounds):
            prefix, *endings = prompts.draw([PREFIX_TOKENS, options.own_tokens, options.own_tokens])
            for waits, ending in zip((cold, repeated), endings, strict=True):
                waits.append(engine.generate([prefix + ending], 1).first)
    medians = [f"{statistics.median(waits) * 1000:.1f}" for waits in (cold, repeated)]
    row = [f"{PREFIX_TOKENS} + {options.own_tokens}", *medians, ratio(cold, repeated)]
    print_table(["Prompt tokens", "New prefix, ms", "Repeated prefix, ms", "Times sooner"], [row])


if __name__ == "__main__":
    main()
