"""Eight streams from `tensorsmith serve` against `engine.generate` on the same prompts, in tokens a second."""

from __future__ import annotations

import argparse
import asyncio
import statistics
import tempfile
import time
import warnings
from collections.abc import Callable
from pathlib import Path

import openai
import orjson
import uvloop

import tensorsmith
from benchmarks.harness import SETTLE_SECONDS, print_table
from benchmarks.serving import work

RECIPE = work.RECIPE.parent / "smollm2" / "recipe.yaml"
PROMPTS = [
    "The history of the bicycle begins",
    "To bake a good loaf of bread, first",
    "A compiler turns source code into",
    "The largest moon of Saturn is",
    "Once upon a time, in a harbour town,",
    "The difference between weather and climate is",
    "Dear committee, I am writing to",
    "Bees find their way home by",
]
"""Each is shorter than a KV block, so no round finds it in the prefix cache."""
ENGINE = "`engine.generate`"

Made = tuple[str, int]
"""A prompt's text, and its count of tokens."""


async def light_stream(port: int, body: dict[str, object]) -> Made:
    """It reads the events as they come, and parses them at the end."""
    content = orjson.dumps(body | {"ignore_eos": True})
    reader, writer = await asyncio.open_connection("127.0.0.1", port)
    writer.write(b"POST /v1/completions HTTP/1.0\r\ncontent-length: %d\r\n\r\n%b" % (len(content), content))
    reply = await reader.read()
    writer.close()
    if b"data: [DONE]" not in reply:
        raise RuntimeError(f"a stream failed: {reply[-500:]!r}")
    *chunks, last = [orjson.loads(line[6:]) for line in reply.splitlines() if line.startswith(b"data: {")]
    return "".join(each["choices"][0]["text"] for each in chunks), last["usage"]["completion_tokens"]


async def openai_stream(client: openai.AsyncOpenAI, body: dict[str, object]) -> Made:
    stream = await client.completions.create(**body, extra_body={"ignore_eos": True})  # type: ignore[call-overload]
    *chunks, last = [each async for each in stream]
    return "".join(each.choices[0].text for each in chunks), last.usage.completion_tokens


def loop_seconds(server: work.Served) -> float:
    """The CPU time of the server's first thread, which runs its event loop."""
    return int(Path(f"/proc/{server.pid}/schedstat").read_text().split()[0]) / 1e9


def compare(artifact: Path, tokens: int, rounds: int) -> None:
    with (
        work.serve(artifact) as server,
        tensorsmith.load(artifact) as engine,
        asyncio.Runner(loop_factory=uvloop.new_event_loop) as runner,
    ):
        client = openai.AsyncOpenAI(
            base_url=f"http://127.0.0.1:{server.port}/v1", api_key="none", max_retries=0
        )
        shared = {"model": engine.name, "max_tokens": tokens, "temperature": 0, "stream": True}
        bodies = [shared | {"prompt": each, "stream_options": {"include_usage": True}} for each in PROMPTS]

        async def light() -> list[Made]:
            return await asyncio.gather(*(light_stream(server.port, body) for body in bodies))

        async def full() -> list[Made]:
            return await asyncio.gather(*(openai_stream(client, body) for body in bodies))

        contenders: dict[str, Callable[[], list[Made]]] = {
            ENGINE: lambda: [
                (each.text, len(each.token_ids)) for each in engine.generate(PROMPTS, tokens, ignore_eos=True)
            ],
            "Streams, a light client": lambda: runner.run(light()),
            "Streams, the `openai` client": lambda: runner.run(full()),
        }
        _race(contenders, server, rounds)
        runner.run(client.close())


def _race(contenders: dict[str, Callable[[], list[Made]]], server: work.Served, rounds: int) -> None:
    """Each round gives every contender a turn. A share is the median of the rounds' own."""
    first = {name: run() for name, run in contenders.items()}
    found: dict[str, list[tuple[float, float, float]]] = {name: [] for name in contenders}
    for _ in range(rounds):
        for name, run in contenders.items():
            time.sleep(SETTLE_SECONDS)
            loop, own, started = loop_seconds(server), time.thread_time(), time.perf_counter()
            tokens = sum(count for _, count in run())
            speed, own = tokens / (time.perf_counter() - started), time.thread_time() - own
            found[name].append((speed, (loop_seconds(server) - loop) / tokens, own / tokens))
    rows = []
    for name, figures in found.items():
        speed, *costs = map(statistics.median, zip(*figures, strict=True))
        share = statistics.median(
            ours[0] / base[0] for ours, base in zip(figures, found[ENGINE], strict=True)
        )
        same = sum(ours == base for ours, base in zip(first[name], first[ENGINE], strict=True))
        served = [*(f"{1e6 * each:.0f}" for each in costs), f"{same} of {len(PROMPTS)}"]
        rows.append([name, f"{speed:,.0f}", f"{share:.0%}", *([""] * 3 if name == ENGINE else served)])
    print_table(["", "Tokens/s", "Share", "Event loop, µs a token", "Client, µs a token", "Same text"], rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--artifact", type=Path, help="a decoder for the CPU; by default SmolLM2's is compiled"
    )
    parser.add_argument("--tokens", type=int, default=128, help="for each prompt")
    parser.add_argument("--rounds", type=int, default=9)
    options = parser.parse_args()
    # The package marks the completions route as deprecated.
    warnings.filterwarnings("ignore", "deprecated")
    with tempfile.TemporaryDirectory() as folder:
        artifact = options.artifact or tensorsmith.compile(RECIPE, Path(folder, "artifact"))
        compare(artifact, options.tokens, options.rounds)


if __name__ == "__main__":
    main()
