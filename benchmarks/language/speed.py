"""Prefill, and decode at batches of 1 and 8, against onnxruntime-genai and llama.cpp."""

from __future__ import annotations

import statistics
from contextlib import ExitStack
from functools import partial

from benchmarks.harness import print_table
from benchmarks.language import ours
from benchmarks.language.contender import Contender
from benchmarks.language.options import parser_for
from benchmarks.language.peers.prepare import GGUF_TYPES, Peers
from benchmarks.language.rounds import Prompts, ratio, take_turns

PROMPT_TOKENS = NEW_TOKENS = 64
BATCHES = (1, 8)
PREFILLS = 5
"""In a turn, since each is short."""
FIGURES = ("Prefill", *(f"Decode, batch {batch}" for batch in BATCHES))


def turn(contender: Contender, prompts: Prompts) -> dict[str, float]:
    """Tokens a second. A sequence's first new token belongs to its prefill."""
    contender.generate(prompts.draw([PROMPT_TOKENS]), 4)
    waits = [contender.generate(prompts.draw([PROMPT_TOKENS]), 1).first for _ in range(PREFILLS)]
    rates = [PROMPT_TOKENS / statistics.median(waits)]
    for batch in BATCHES:
        timing = contender.generate(prompts.draw([PROMPT_TOKENS] * batch), NEW_TOKENS)
        rates.append(timing.later_tokens / timing.rest)
    return dict(zip(FIGURES, rates, strict=True))


def main() -> None:
    parser = parser_for(__doc__, also=True)
    parser.add_argument("--rounds", type=int, default=7)
    options = parser.parse_args()
    peers = Peers(options.peers, options.model)
    artifacts = ours.artifacts(options)
    with ExitStack() as stack:
        enter = stack.enter_context
        contenders: dict[str, Contender] = {name: enter(ours.start(path)) for name, path in artifacts.items()}
        contenders |= {
            "genai int4": enter(peers.genai(pruned=False)),
            "genai int4, prune_lm_head": enter(peers.genai(pruned=True)),
        }
        for type in GGUF_TYPES:
            contenders[f"llama.cpp {type}"] = enter(peers.llama(type, flash_attention=False))
            contenders[f"llama.cpp {type}, flash attention"] = enter(peers.llama(type, flash_attention=True))
        results = take_turns({name: partial(turn, each) for name, each in contenders.items()}, options.rounds)

    table = []
    for name, rounds in results.items():
        for figure in FIGURES:
            rates = [each[figure] for each in rounds]
            leads = [ratio([each[figure] for each in results[own]], rates) for own in artifacts]
            table.append([name, figure, f"{statistics.median(rates):.0f}", *leads])
    print_table(["Engine", "Work", "Tokens/s", *(f"Lead of {name}" for name in artifacts)], table)


if __name__ == "__main__":
    main()
