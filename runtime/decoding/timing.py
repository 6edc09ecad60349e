"""Times generation: the wait for the first token, and tokens a second in prefill and in decode."""

from __future__ import annotations

import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from tensorsmith.runtime.decoding.decoder import Decoder
from tensorsmith.runtime.engine import Engine, decoder_of
from tensorsmith.runtime.timing import FEWEST_RUNS, Latency, let_threads_settle, summarise


@dataclass(frozen=True)
class GenerationTiming:
    batch: int
    prompt_tokens: int
    new_tokens: int
    """These three are what was run: the sizes asked for, cut down to what the context and the pool hold at once."""
    first_token: Latency
    """From the call until every prompt of the batch has its first token."""
    prefill_tokens_per_second: float
    decode_tokens_per_second: float
    """Of the whole batch, once it is prefilled. 0 where there is no second token."""


def measure_generation(
    engine: Engine | Decoder,
    batch: int,
    prompt_tokens: int,
    new_tokens: int,
    seconds: float = 3.0,
    adapters: Sequence[str | None] | None = None,
) -> GenerationTiming:
    """Greedy, on random prompts, and without the prefix cache or prompt lookup, whose gains depend on the text.

    Prefill and decode get half of `seconds` each. `adapters` has a name or None for each of the `batch` prompts.
    """
    decoder = decoder_of(engine) if isinstance(engine, Engine) else engine
    record, random = decoder.record, np.random.default_rng(0)
    # The prompt gives way first, but keeps half of the room.
    prompt_tokens = min(prompt_tokens, max(record.longest - new_tokens, record.longest // 2, 1))
    new_tokens = min(new_tokens, record.longest - prompt_tokens)
    if pool := record.pool:
        batch = min(batch, pool.blocks // -(-(prompt_tokens + new_tokens) // pool.block_size))

    def runs(count: int, budget: float, fewest: int) -> Iterator[list[list[float]]]:
        """For each run and prompt, when its tokens came."""
        deadline = time.perf_counter() + budget
        while (fewest := fewest - 1) >= 0 or time.perf_counter() < deadline:
            prompts = random.integers(record.vocabulary, size=(batch, prompt_tokens))
            done = engine.generate(
                prompts,
                count,
                adapters=adapters and adapters[:batch],
                ignore_eos=True,
                cache_prefix=False,
                prompt_lookup=False,
            )
            yield [each.token_seconds for each in done]

    let_threads_settle()
    list(runs(min(2, new_tokens), seconds / 10, 1))
    waits = [1000 * max(times[0] for times in run) for run in runs(1, seconds / 2, FEWEST_RUNS)]
    first_token = summarise(waits, batch)
    tokens, spent = 0, 0.0
    for run in runs(new_tokens, seconds / 2, 1) if new_tokens > 1 else ():
        prefilled = max(times[0] for times in run)
        tokens += sum(moment > prefilled for times in run for moment in times)
        spent += max(times[-1] for times in run) - prefilled
    return GenerationTiming(
        batch,
        prompt_tokens,
        new_tokens,
        first_token,
        first_token.rows_per_second * prompt_tokens,
        tokens / spent if tokens else 0.0,
    )
