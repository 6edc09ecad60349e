"""Decides which tokens each step runs, and in which blocks. It knows no device, model, thread or clock."""

from __future__ import annotations

from collections import deque
from typing import Generic, TypeVar

from tensorsmith.runtime.adapters.slots import Adapter
from tensorsmith.runtime.decoding.counters import Counters
from tensorsmith.runtime.decoding.drafting import BUSIEST_STEP, LEAST_CHANCE, Budget
from tensorsmith.runtime.decoding.pool import BlockPool, Entry, Key
from tensorsmith.runtime.decoding.sequence import Chunk, TokenSequence

S = TypeVar("S", bound=TokenSequence)


class Scheduler(Generic[S]):
    """Every sequence must fit the pool alone. The oldest one running is never preempted, so each step advances."""

    def __init__(self, pool: BlockPool, counters: Counters, step_tokens: int, adapter_slots: int = 0) -> None:
        self.pool = pool
        self.adapter_slots = adapter_slots
        """The running sequences have at most this many adapters, so that a step can hold them all."""
        self.running: list[S] = []
        self.waiting: deque[S] = deque()
        self._counters = counters
        self._step_tokens = step_tokens
        # Half of each step is left for prefill, however many sequences decode.
        self._most_running = max(1, step_tokens // 2)

    def add(self, sequence: S) -> None:
        sequence.forget()
        self.waiting.append(sequence)

    def remove(self, sequence: S, *, spoiled: bool = False) -> None:
        (self.running if sequence.blocks else self.waiting).remove(sequence)
        if spoiled:
            for block in sequence.blocks:
                self.pool.withdraw(block)
        self._release(sequence)

    def plan(self) -> list[Chunk[S]]:
        """The next step. It is empty only if there is no sequence."""
        chunks: list[Chunk[S]] = []
        running, left = self.running, self._step_tokens
        before = len(running)
        while len(chunks) < len(running):
            # A token is set aside for each of the others.
            chunk = self._extend(running[len(chunks)], left - (len(running) - len(chunks) - 1))
            if chunk is not None:
                chunks.append(chunk)
                left -= chunk.stop - chunk.start
        if self.waiting and left and before == len(running) < self._most_running:
            self._admit(chunks, left)
        self._draft(chunks)
        return chunks

    def commit(self, chunks: list[Chunk[S]]) -> None:
        """Records that the step ran. Only now can others share the blocks that it filled."""
        pool, counters, size = self.pool, self._counters, self.pool.block_size
        for chunk in chunks:
            if chunk.sequence.published < chunk.stop // size:
                self._publish(chunk.sequence, chunk.stop)
        in_use, empty = len(pool.holders), 0
        for sequence in self.running:
            empty += -sequence.computed % size
        counters.steps += 1
        counters.kv_waste += (empty / (in_use * size) - counters.kv_waste) / counters.steps
        if in_use > counters.blocks_peak:
            counters.blocks_peak = in_use

    def settle(self, chunk: Chunk[S]) -> None:
        """Keeps as much of a draft as the sequence has taken up since `commit`, and gives back the other blocks."""
        sequence = chunk.sequence
        for guess, token in zip(chunk.draft, sequence.tokens[chunk.stop :], strict=False):
            if guess != token:
                break
            sequence.computed += 1
        self._counters.drafted_tokens += len(chunk.draft)
        self._counters.accepted_tokens += sequence.computed - chunk.stop
        self._publish(sequence, sequence.computed)
        # Rejected tokens in the last block lie past the end, where the next step writes before it reads.
        needed = -(-sequence.computed // self.pool.block_size)
        self.pool.release(sequence.blocks[needed:])
        del sequence.blocks[needed:]

    def adapters(self) -> set[Adapter]:
        """Those that need a slot."""
        return {sequence.adapter for sequence in self.running if sequence.adapter}

    def _extend(self, sequence: S, most: int) -> Chunk[S] | None:
        """Finds blocks for up to `most` more tokens, preempting the youngest. None if that was `sequence`."""
        stop = min(len(sequence.tokens), sequence.computed + most)
        while len(sequence.blocks) * self.pool.block_size < stop:
            if self.pool.available:
                sequence.blocks.append(self.pool.take())
                continue
            youngest = self.running.pop()
            self._release(youngest)
            self.waiting.appendleft(youngest)
            self._counters.preemptions += 1
            if youngest is sequence:
                return None
        start, sequence.computed = sequence.computed, stop
        return Chunk(sequence, start, stop, max(0, stop - max(start, sequence.wanted)))

    def _draft(self, chunks: list[Chunk[S]]) -> None:
        """Drafts get the tokens and blocks that the step has left, so they never hold back or preempt a sequence."""
        if len(chunks) >= BUSIEST_STEP:
            return
        pool, budget = self.pool, None
        for chunk in chunks:
            sequence, lookup = chunk.sequence, chunk.sequence.lookup
            if lookup and chunk.start + 1 == len(sequence.tokens) and lookup.follow() > LEAST_CHANCE:
                budget = budget or Budget(sum([each.stop - each.start for each in chunks]), self._step_tokens)
                spare = (len(sequence.blocks) + pool.available) * pool.block_size - chunk.stop
                chunk.draft = budget.draft(lookup.guesses(), spare)
                chunk.rows += len(chunk.draft)
                while len(sequence.blocks) * pool.block_size < chunk.stop + len(chunk.draft):
                    sequence.blocks.append(pool.take())

    def _publish(self, sequence: S, stop: int) -> None:
        size = self.pool.block_size
        while sequence.namespace is not None and (index := sequence.published) < stop // size:
            key = sequence.key(index, sequence.serial, size)
            sequence.serial = self.pool.publish(sequence.blocks[index], key)
            sequence.published += 1

    def _admit(self, chunks: list[Chunk[S]], left: int) -> None:
        """Starts sequences in their order of arrival, each once all that it has so far fits."""
        pool, size = self.pool, self.pool.block_size
        underway = set(map(self._next_key, self.running))
        adapters = self.adapters()
        place = 0
        while left and place < len(self.waiting) and len(self.running) < self._most_running:
            sequence = self.waiting[place]
            if sequence.adapter and sequence.adapter not in adapters and len(adapters) >= self.adapter_slots:
                # Were later ones to pass it, they could keep every slot for ever.
                return
            found, missing = self._match(sequence)
            if missing is not None and missing in underway:
                # It shares that block in a later step, rather than compute it again in this one.
                place += 1
                continue
            needed = -(-len(sequence.tokens) // size) - sum(entry.block in pool.holders for entry in found)
            # Without some room for the others to grow, it would be preempted at once.
            if needed + min(len(self.running), pool.blocks // 32) > pool.available:
                return
            del self.waiting[place]
            self.running.append(sequence)
            if sequence.adapter:
                adapters.add(sequence.adapter)
            for block, sequence.serial in found:
                pool.share(block)
                sequence.blocks.append(block)
            sequence.published, sequence.computed = len(found), len(found) * size
            self._counters.cached_tokens += sequence.computed
            if sequence.cached is None:
                sequence.cached = sequence.computed
            if chunk := self._extend(sequence, left):
                chunks.append(chunk)
                left -= chunk.stop - chunk.start
                underway.add(self._next_key(sequence))

    def _match(self, sequence: S) -> tuple[list[Entry], Key | None]:
        """The cached blocks that it can start from, and the key of the next one that it could use."""
        found: list[Entry] = []
        size = self.pool.block_size
        for index in range(0 if sequence.namespace is None else sequence.wanted // size):
            key = sequence.key(index, found[-1].serial if found else 0, size)
            if (entry := self.pool.find(key)) is None:
                return found, key
            found.append(entry)
        return found, None

    def _next_key(self, sequence: S) -> Key:
        return sequence.key(sequence.published, sequence.serial, self.pool.block_size)

    def _release(self, sequence: S) -> None:
        self.pool.release(sequence.blocks)
        sequence.forget()
