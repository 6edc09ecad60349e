"""A language model's calls: each checks all that it was given, makes requests of it, and waits for them."""

from __future__ import annotations

import math
import secrets
import sys
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict
from typing import Any, Unpack

import numpy as np

from tensorsmith.decoder import CHAT_TEMPLATE, TOKENIZER, DecoderRecord
from tensorsmith.errors import CLOSED, InputError, RunError
from tensorsmith.runtime.adapters.slots import Adapter, Slots
from tensorsmith.runtime.adapters.store import Choice, Store, refuse_any
from tensorsmith.runtime.decoding import arguments
from tensorsmith.runtime.decoding.batcher import Batcher
from tensorsmith.runtime.decoding.chat import ChatTemplate
from tensorsmith.runtime.decoding.driver import Driver
from tensorsmith.runtime.decoding.options import Options, read_settings
from tensorsmith.runtime.decoding.overlapped_batcher import OverlappedBatcher
from tensorsmith.runtime.decoding.prompts import Prompt, Prompts
from tensorsmith.runtime.decoding.pump import Pump
from tensorsmith.runtime.decoding.requests import Generation, Request, Scoring
from tensorsmith.runtime.decoding.results import Completion
from tensorsmith.runtime.decoding.stepper import (
    STEP_TOKENS,
    AdaptedStepper,
    OverlappedStepper,
    PagedStepper,
    Stepper,
    UnpagedStepper,
)
from tensorsmith.runtime.decoding.stream import Stream
from tensorsmith.runtime.decoding.tokenizer import Tokenizer
from tensorsmith.runtime.executors.base import Executor, OverlappedSteps
from tensorsmith.signature import Array
from tensorsmith.units import format_bytes


class Decoder:
    """Safe to call from many threads, whose requests share its steps."""

    def __init__(
        self,
        executor: Executor,
        record: DecoderRecord,
        text_files: Mapping[str, bytes],
        adapters: Store | None = None,
        *,
        prompt_lookup: bool = False,
    ) -> None:
        """`adapters` is for a graph with adapter inputs. `prompt_lookup` is for the calls that do not say."""
        self.record = record
        self._prompt_lookup = prompt_lookup
        self._adapters = adapters
        self.tokenizer = Tokenizer(text_files[TOKENIZER]) if TOKENIZER in text_files else None
        self._chat = None
        if self.tokenizer and CHAT_TEMPLATE in text_files:
            self._chat = ChatTemplate(text_files[CHAT_TEMPLATE], record.special_tokens)
        self.prompts = Prompts(record, self.tokenizer)
        slots = adapters.slots if adapters else None
        if slots:
            executor.share(slots)
        self._batcher = _open_batcher(executor, record, slots)
        self._driver = Driver(self._batcher)
        self._pump = Pump(self._driver)

    def generate(
        self,
        prompts: Prompt | Iterable[Prompt],
        max_new_tokens: int | Sequence[int] = 64,
        *,
        adapters: Choice = None,
        temperature: float = 0.0,
        ignore_eos: bool = False,
        **options: Unpack[Options],
    ) -> list[Completion]:
        requests = self._generations(
            self.prompts.many(prompts), max_new_tokens, adapters, temperature, ignore_eos, options
        )
        self._complete(requests)
        return [request.completion() for request in requests]

    def stream(
        self,
        prompt: Prompt,
        max_new_tokens: int = 64,
        *,
        adapter: str | None = None,
        temperature: float = 0.0,
        ignore_eos: bool = False,
        **options: Unpack[Options],
    ) -> Stream:
        requests = self._generations(
            [self.prompts.one(prompt)], max_new_tokens, adapter, temperature, ignore_eos, options
        )
        stream = Stream(self._driver, self._pump, requests[0])
        self._driver.submit(requests)
        return stream

    def chat_prompt(
        self,
        messages: Sequence[Mapping[str, object]],
        *,
        add_generation_prompt: bool = True,
        **variables: object,
    ) -> list[int]:
        if self._batcher.closed:
            raise RunError(CLOSED)
        if self._chat is None:
            raise InputError("this model has no chat template. Give it a plain prompt")
        variables["add_generation_prompt"] = arguments.flag("add_generation_prompt", add_generation_prompt)
        # A template writes its own start token.
        return self.prompts.one(self._chat.render(messages, variables), "the conversation", framed=False)

    def logits(self, token_ids: Prompt, *, adapter: str | None = None, prefill: int | None = None) -> Array:
        """The first `prefill` tokens are run together, and the rest one a step."""
        tokens = self.prompts.one(token_ids)
        first = len(tokens) if prefill is None else max(1, arguments.whole("prefill", prefill))
        out = self._zeros(len(tokens))
        self._complete([Scoring(tokens, first, out, self._choose(adapter, 1, "prompt")[0])])
        return out

    def run(self, input_ids: Array, mask: Array | None = None, adapters: Choice = None) -> Array:
        """Logits for `[batch, sequence]` ids. Tokens where `mask` is 0 are dropped, and get zeros."""
        mask = np.ones(input_ids.shape, bool) if mask is None else mask != 0
        rows = {
            row: self.prompts.one(input_ids[row, mask[row]], f"row {row} of input_ids")
            for row in np.flatnonzero(mask.any(axis=1)).tolist()
        }
        chosen = self._choose(adapters, len(input_ids), "row")
        out = self._zeros(*input_ids.shape)
        self._complete([Scoring(tokens, len(tokens), out[row], chosen[row]) for row, tokens in rows.items()])
        for row, tokens in rows.items():
            if not mask[row, : len(tokens)].all():
                out[row, mask[row]] = out[row, : len(tokens)].copy()
                out[row, ~mask[row]] = 0
        return out

    @property
    def requests(self) -> int:
        """How many are running or waiting."""
        scheduler = self._batcher.scheduler
        return len(scheduler.running) + len(scheduler.waiting) + len(self._batcher.arrivals)

    def stats(self) -> dict[str, float]:
        scheduler = self._batcher.scheduler
        pool, in_use, cached = scheduler.pool, len(scheduler.pool.holders), len(scheduler.pool.idle)
        counters = asdict(self._batcher.counters)
        blocks = {
            "blocks_total": pool.blocks,
            "blocks_in_use": in_use,
            "blocks_cached": cached,
            "blocks_free": pool.blocks - in_use - cached,
            "blocks_peak": counters.pop("blocks_peak"),
            "kv_waste": counters.pop("kv_waste"),
        }
        return {
            **counters,
            "running": len(scheduler.running),
            "waiting": len(scheduler.waiting) + len(self._batcher.arrivals),
            **(blocks if self.record.pool else dict.fromkeys(blocks, 0)),
        }

    def close(self) -> None:
        """Never waits. Calls in flight fail when their step ends, and the pool is freed then."""
        self._driver.close()
        if self._chat:
            self._chat.close()

    def _choose(self, choice: Choice, count: int, unit: str) -> list[Adapter | None]:
        if (store := self._adapters) is None:
            refuse_any(choice)
            return [None] * count
        chosen, slots = store.choose(choice, count, unit), store.slots
        for place, (adapter, rows) in enumerate(Counter(chosen).items()):
            store.count(adapter, rows)
            if adapter and adapter.packed.mapped and place < slots.count and not slots.holds(adapter):
                adapter.packed.mapped.prefetch()
        return chosen

    def _complete(self, requests: Sequence[Request]) -> None:
        try:
            self._driver.submit(requests)
            for request in requests:
                self._driver.wait(request)
                request.finish_reason()
        except BaseException:
            self._driver.cancel(requests)
            raise

    def _generations(
        self,
        prompts: list[list[int]],
        max_new_tokens: object,
        adapters: Choice,
        temperature: float,
        ignore_eos: bool,
        options: Options,
    ) -> list[Generation]:
        settings = read_settings(
            self.record, self.tokenizer, temperature, ignore_eos, options, prompt_lookup=self._prompt_lookup
        )
        counts = arguments.for_each("max_new_tokens", max_new_tokens, len(prompts))
        seeds = arguments.for_each("seed", options.get("seed"), len(prompts))
        return [
            Generation(
                prompt,
                min(arguments.whole("max_new_tokens", count), self.record.longest - len(prompt)),
                secrets.randbits(64) if seed is None else arguments.whole("seed", seed, -math.inf),
                settings,
                adapter,
            )
            for prompt, count, seed, adapter in zip(
                prompts, counts, seeds, self._choose(adapters, len(prompts), "prompt"), strict=True
            )
        ]

    def _zeros(self, *shape: int) -> Array:
        try:
            return np.zeros((*shape, self.record.vocabulary), np.float32)
        except MemoryError:
            size = format_bytes(4 * math.prod(shape) * self.record.vocabulary)
            raise RunError(
                f"the logits would take {size}, which this machine lacks. Give fewer tokens"
            ) from None


def _open_batcher(executor: Executor, record: DecoderRecord, slots: Slots | None) -> Batcher[Any]:
    limits = STEP_TOKENS, slots.count if slots else 0
    stepper: Stepper
    if pool := record.pool:
        steps, blocks = executor.open_steps(pool, record.vocabulary, slots), (pool.blocks, pool.block_size)
        if isinstance(steps, OverlappedSteps) and steps.depth > 1:
            return OverlappedBatcher(OverlappedStepper(steps, slots), *blocks, *limits)
        stepper = PagedStepper(steps, adapters=bool(slots))
    else:
        # Blocks then stand for nothing, and never run out.
        stepper = UnpagedStepper(executor, record.vocabulary, slots)
        blocks = sys.maxsize, record.context
    return Batcher(AdaptedStepper(stepper, slots) if slots else stepper, *blocks, *limits)
