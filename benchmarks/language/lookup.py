"""Decode with prompt lookup against decode without it, on tasks that quote their prompt and tasks that do not."""

from __future__ import annotations

import itertools
import sys
import time
from contextlib import closing
from dataclasses import dataclass, field
from pathlib import Path

from benchmarks.harness import THREADS, print_table
from benchmarks.language import ours
from benchmarks.language.contender import Tokens
from benchmarks.language.options import parser_for
from benchmarks.language.tasks import Task, draw_tasks
from tensorsmith.artifact.manifest import read_manifest
from tensorsmith.runtime.decoding import Decoder, Stream
from tensorsmith.runtime.executors import open_executor


@dataclass
class Side:
    """One way to decode, with a pool of its own."""

    decoder: Decoder
    tokens: int = 0
    seconds: list[float] = field(default_factory=list)
    """For each batch, the time after its first tokens."""
    streams: list[Stream] = field(default_factory=list)

    def start(self, prompts: list[Tokens], new_tokens: int, temperature: float) -> None:
        # With the prompts cached, all of a batch start to decode together.
        self.decoder.generate(prompts, 1)
        self.streams = [
            self.decoder.stream(prompt, new_tokens, temperature=temperature, seed=sum(prompt))
            for prompt in prompts
        ]
        self.seconds.append(0.0)
        self.read()
        self.seconds[-1] = 0.0
        self.tokens -= sum(stream.generated for stream in self.streams)

    def read(self) -> bool:
        """A token of each stream. False once all have ended."""
        started = time.perf_counter()
        pieces = [next(stream, None) for stream in self.streams]
        self.seconds[-1] += time.perf_counter() - started
        return any(pieces)

    def finish(self) -> list[Tokens]:
        self.tokens += sum(stream.generated for stream in self.streams)
        return [stream.completion().token_ids for stream in self.streams]


def measure(off: Side, on: Side, task: Task, batches: list[list[Tokens]], new_tokens: int) -> list[str]:
    """The sides take turns token by token, so that a drift in the machine's speed falls on both."""
    before = on.decoder.stats()
    for prompts in batches:
        for side in (off, on):
            side.start(prompts, new_tokens, task.temperature)
        for first, second in itertools.cycle([(off, on), (on, off)]):
            if not first.read() | second.read():
                break
        if off.finish() != on.finish():
            raise SystemExit(f"{task.name}: prompt lookup changed an answer.")
    after = on.decoder.stats()
    slow, fast = (side.tokens / sum(side.seconds) for side in (off, on))
    ratios = [plain / drafting for plain, drafting in zip(off.seconds, on.seconds, strict=True)]
    return [
        task.name,
        "yes" if task.quotes else "no",
        str(on.tokens),
        *(str(after[key] - before[key]) for key in ("drafted_tokens", "accepted_tokens")),
        f"{slow:.0f}",
        f"{fast:.0f}",
        f"{fast / slow:.2f}" + (f" ({min(ratios):.2f} to {max(ratios):.2f})" if len(ratios) > 1 else ""),
    ]


def main() -> None:
    parser = parser_for(__doc__, peers=False)
    parser.add_argument("--text", type=Path, required=True, help="a paragraph a line, such as WikiText-2")
    parser.add_argument("--requests", type=int, default=6, help="of each task")
    parser.add_argument("--batch", type=int, default=1)
    parser.add_argument("--new-tokens", type=int, default=96, help="at most; the end token ends an answer")
    options = parser.parse_args()
    folder = options.artifact or ours.compile_recipe(options.model)
    manifest = read_manifest(folder)
    if (record := manifest.decoder) is None or manifest.adapters:
        raise SystemExit(f"{folder} must hold a decoder without adapters.")
    # One session serves both sides, so they share their weights and threads.
    executor = open_executor(folder, "cpu", manifest.targets["cpu"], THREADS)
    plain, drafting = (Decoder(executor, record, {}, prompt_lookup=each) for each in (False, True))
    text_files = {name: (folder / name).read_bytes() for name in record.text_files}
    rows = []
    with closing(Decoder(executor, record, text_files)) as chat:
        for task in draw_tasks(options.text, options.requests, part=1):
            prompts = [chat.chat_prompt([{"role": "user", "content": each}]) for each in task.messages]
            batches = [
                prompts[first : first + options.batch] for first in range(0, len(prompts), options.batch)
            ]
            rows.append(measure(Side(plain), Side(drafting), task, batches, options.new_tokens))
            print(*rows[-1], sep=", ", file=sys.stderr)
    titles = ["Tokens", "Drafted", "Accepted", "Off, tokens/s", "On, tokens/s", "Times as fast"]
    print_table(["Task", "Quotes", *titles], rows)


if __name__ == "__main__":
    main()
