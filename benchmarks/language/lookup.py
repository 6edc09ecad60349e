"""Decode with prompt lookup against decode without it, on tasks that quote their prompt and tasks that do not."""

from __future__ import annotations

import sys
from collections import Counter
from pathlib import Path

import tensorsmith
from benchmarks.harness import print_table
from benchmarks.language import ours
from benchmarks.language.options import parser_for
from benchmarks.language.tasks import Task, draw_tasks

COUNTED = ("drafted_tokens", "accepted_tokens")


def measure(engine: tensorsmith.Engine, task: Task, batch: int, new_tokens: int, rounds: int) -> list[str]:
    """Each batch is answered both ways in turn, and a time is its least over the rounds."""
    prompts = [engine.chat_prompt([{"role": "user", "content": each}]) for each in task.messages]
    total = Counter[str]()
    plain, drafting = [], []
    for number, first in enumerate(range(0, len(prompts), batch)):
        group = prompts[first : first + batch]
        # With the prompts cached, all of a batch start to decode together.
        engine.generate(group, 1)
        seconds: dict[bool, list[float]] = {False: [], True: []}
        answers, before = [], engine.stats()
        for turn in range(number, number + rounds):
            for lookup in (False, True)[:: -1 if turn % 2 else 1]:
                done = engine.generate(
                    group, new_tokens, temperature=task.temperature, seed=number, prompt_lookup=lookup
                )
                answers.append(done)
                moments = [moment for each in done for moment in each.token_seconds]
                seconds[lookup].append(max(moments) - min(moments))
        if any(each != done for each in answers):
            raise SystemExit(f"{task.name}: prompt lookup changed an answer.")
        after = engine.stats()
        total.update({key: (after[key] - before[key]) // rounds for key in COUNTED})
        total["tokens"] += sum(moment > min(moments) for moment in moments)
        plain.append(min(seconds[False]))
        drafting.append(min(seconds[True]))
    ratios = [slow / fast for slow, fast in zip(plain, drafting, strict=True) if fast]
    return [
        task.name,
        "yes" if task.quotes else "no",
        *(str(total[key]) for key in ("tokens", *COUNTED)),
        *(f"{total['tokens'] / sum(each):.0f}" for each in (plain, drafting)),
        f"{sum(plain) / sum(drafting):.2f}",
        f"{min(ratios):.2f} to {max(ratios):.2f}",
    ]


def main() -> None:
    parser = parser_for(__doc__, peers=False)
    parser.add_argument("--text", type=Path, required=True, help="a paragraph a line, such as WikiText-2")
    parser.add_argument("--requests", type=int, default=8, help="of each task")
    parser.add_argument("--batch", type=int, default=1)
    parser.add_argument("--new-tokens", type=int, default=128, help="at most; the end token ends an answer")
    parser.add_argument("--rounds", type=int, default=2)
    options = parser.parse_args()
    rows = []
    with ours.start(options.artifact or ours.compile_recipe(options.model)) as contender:
        contender.generate([[1]], 32)
        for task in draw_tasks(options.text, options.requests, part=1):
            print(task.name, file=sys.stderr)
            rows.append(measure(contender.engine, task, options.batch, options.new_tokens, options.rounds))
    titles = ["Tokens", "Drafted", "Accepted", "Off, tokens/s", "On, tokens/s", "Times as fast", "By batch"]
    print_table(["Task", "Quotes", *titles], rows)


if __name__ == "__main__":
    main()
