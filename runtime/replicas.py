"""Several engines of one target behind one engine's calls, each with its own weights, threads and KV pool."""

from __future__ import annotations

import itertools
import os
import threading
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import ExitStack, suppress
from typing import Any, TypeVar, Unpack

from tensorsmith.errors import TensorsmithError
from tensorsmith.runtime.adapters import Choice, Store
from tensorsmith.runtime.adapters.store import refuse_any
from tensorsmith.runtime.decoding import Completion, Stream
from tensorsmith.runtime.decoding.arguments import for_each
from tensorsmith.runtime.decoding.options import Options
from tensorsmith.runtime.decoding.prompts import Prompt
from tensorsmith.runtime.engine import Engine, decoder_of
from tensorsmith.runtime.numa.census import add_counts
from tensorsmith.runtime.numa.topology import format_list, parse_list
from tensorsmith.runtime.tables.totals import add_tables
from tensorsmith.signature import Array, Batch

SAME = "target", "vector_path", "adapters_registered", "adapter_loads", "adapter_stored_bytes"
"""Figures that are not added up."""

T = TypeVar("T")


class ReplicatedEngine(Engine):
    """A call goes to the replica with the least to do, and equals take turns. It has no executor of its own."""

    def __init__(self, replicas: Sequence[Engine]) -> None:
        first = replicas[0]
        self.name, self.target = first.name, first.target
        self.threads = sum(each.threads for each in replicas)
        self._replicas = replicas
        # For what needs no weights: prompts, chat templates and the names of adapters.
        self._decoder, self._store = first._decoder, first._store
        self._calls: list[set[object]] = [set() for _ in replicas]
        self._turns = itertools.count()
        self._lock = threading.Lock()
        """Keeps changes of adapters in one order on all replicas."""

    def run(self, inputs: Mapping[str, object], adapters: Choice = None) -> Batch:
        return self._call(lambda replica: replica.run(inputs, adapters))

    def generate(
        self,
        prompts: Prompt | Iterable[Prompt],
        max_new_tokens: int | Sequence[int] = 64,
        adapters: Choice = None,
        temperature: float = 0.0,
        ignore_eos: bool = False,
        **options: Unpack[Options],
    ) -> list[Completion]:
        """The prompts are spread over the replicas."""
        decoder = decoder_of(self)
        given = decoder.prompts.many(prompts)
        if len(given) < 2:
            return self._call(
                lambda replica: replica.generate(
                    given, max_new_tokens, adapters, temperature, ignore_eos, **options
                )
            )
        counts: list[Any] = for_each("max_new_tokens", max_new_tokens, len(given))
        seeds: list[Any] = for_each("seed", options.get("seed"), len(given))
        names: list[Any]
        if store := self._store:
            names = [each and each.name for each in store.choose(adapters, len(given), "prompt")]
        else:
            refuse_any(adapters)
            names = [None] * len(given)
        with ExitStack() as cancelling:
            streams, shares = [], dict[int, list[Stream]]()
            for prompt, count, seed, name in zip(given, counts, seeds, names, strict=True):
                own: Options = {**options, "seed": seed}
                stream = self._replicas[number := self._idlest()].stream(
                    prompt, count, name, temperature, ignore_eos, **own
                )
                streams.append(cancelling.enter_context(stream))
                shares.setdefault(number, []).append(stream)
            return _complete(streams, list(shares.values()))

    def stream(
        self,
        prompt: Prompt,
        max_new_tokens: int = 64,
        adapter: str | None = None,
        temperature: float = 0.0,
        ignore_eos: bool = False,
        **options: Unpack[Options],
    ) -> Stream:
        replica = self._replicas[self._idlest()]
        return replica.stream(prompt, max_new_tokens, adapter, temperature, ignore_eos, **options)

    def logits(self, token_ids: Prompt, adapter: str | None = None, *, prefill: int | None = None) -> Array:
        return self._call(lambda replica: replica.logits(token_ids, adapter, prefill=prefill))

    def load_adapter(self, name: str, folder: str | os.PathLike[str]) -> None:
        """It is read once. Calls that begin after this returns find it on every replica."""
        packed = self._replicas[0]._read_adapter(name, folder)
        with self._lock:
            # The first is the one that lists it, so it has it last.
            for replica in reversed(self._replicas):
                replica._register_adapter(name, packed)

    def unload_adapter(self, name: str) -> None:
        with self._lock:
            for replica in self._replicas:
                replica.unload_adapter(name)

    def _store_for(self, method: str) -> Store:
        return self._replicas[0]._store_for(method)

    def stats(self) -> dict[str, Any]:
        """The replicas' counters added up, with each one's own under `by_replica`."""
        each = [replica.stats() for replica in self._replicas]
        total = dict(each[0])
        for key, value in each[0].items():
            if key not in SAME and isinstance(value, int | float):
                total[key] = sum(figures[key] for figures in each)
        if "kv_waste" in total:
            total["kv_waste"] = sum(own["kv_waste"] * own["steps"] for own in each) / max(1, total["steps"])
        if "adapter_rows" in total:
            total["adapter_rows"] = add_counts(figures["adapter_rows"] for figures in each)
        total |= add_tables(each)
        return total | {"numa": _merge([figures["numa"] for figures in each]), "by_replica": each}

    def close(self) -> None:
        for replica in self._replicas:
            replica.close()

    def _idlest(self) -> int:
        start, count = next(self._turns), len(self._replicas)
        return min(((start + step) % count for step in range(count)), key=self._load)

    def _load(self, number: int) -> int:
        decoder = self._replicas[number]._decoder
        return max(len(self._calls[number]), decoder.requests if decoder else 0)

    def _call(self, work: Callable[[Engine], T]) -> T:
        number, call = self._idlest(), object()
        try:
            self._calls[number].add(call)
            return work(self._replicas[number])
        finally:
            self._calls[number].discard(call)


def _complete(streams: list[Stream], shares: list[list[Stream]]) -> list[Completion]:
    """A replica steps only while a thread waits for it, so each but the first gets a thread."""

    def wait(share: list[Stream]) -> None:
        # The caller meets the same error when it asks for that completion.
        with suppress(TensorsmithError):
            for stream in share:
                stream.completion()

    for share in shares[1:]:
        threading.Thread(target=wait, args=[share], name="tensorsmith replica", daemon=True).start()
    done = {stream: stream.completion() for share in shares for stream in share}
    return [done[stream] for stream in streams]


def _merge(each: list[dict[str, Any]]) -> dict[str, Any]:
    """Pages and misses are the process's and the machine's already."""
    merged = {
        key: sorted({item for own in each for item in own[key]})
        for key in ("nodes", "memory_nodes", "refused")
    }
    return {
        **each[0],
        **merged,
        "cpus": format_list({cpu for own in each for cpu in parse_list(own["cpus"] or "")}) or None,
        "thread_cpus": [cpus for own in each for cpus in own["thread_cpus"]],
        "loaded_pages": add_counts(own["loaded_pages"] for own in each),
    }
