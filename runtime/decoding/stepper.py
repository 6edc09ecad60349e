"""Runs planned steps on a device. `Stepper` is all that the rest of decoding knows of one."""

from __future__ import annotations

import math
import mmap
from collections.abc import Sequence
from contextlib import suppress
from typing import Protocol

import numpy as np

from tensorsmith import decoder as step
from tensorsmith.adapters import BASE, INDEX, SLOTS, STORE
from tensorsmith.decoder import PoolRecord
from tensorsmith.errors import InputError, RunError
from tensorsmith.runtime.adapters.slots import Slots
from tensorsmith.runtime.decoding.sequence import Chunk, TokenSequence
from tensorsmith.runtime.executor import Executor
from tensorsmith.signature import Array
from tensorsmith.units import format_bytes

STEP_TOKENS = 512
KEPT_ROWS = 64
"""Logits of up to this many rows go to one buffer, which spares a step its page faults."""
POOL_TYPES = {
    "tensor(float)": (1, 4),
    "tensor(uint8)": (2, 1),
    "tensor(int8)": (3, 1),
    "tensor(float16)": (10, 2),
}
"""ONNX's number for each type, and its bytes."""


class Stepper(Protocol):
    def run(self, chunks: Sequence[Chunk[TokenSequence]]) -> Array:
        """The chunks' rows of logits, in order. They are valid until the next call. A failure is a `RunError`."""


class AdaptedStepper:
    """Brings a step's adapters into slots first. A step holds every running sequence, so nothing else pins one."""

    def __init__(self, stepper: Stepper, slots: Slots) -> None:
        self._stepper = stepper
        self._slots = slots

    def run(self, chunks: Sequence[Chunk[TokenSequence]]) -> Array:
        adapters = [chunk.sequence.adapter for chunk in chunks if chunk.sequence.adapter]
        found = iter(self._slots.place(adapters) or ())
        for chunk in chunks:
            chunk.sequence.slot = next(found) if chunk.sequence.adapter else BASE
        return self._stepper.run(chunks)


class PagedStepper:
    """Binds the pool and the adapters once, and the other inputs again only when their shapes change."""

    def __init__(
        self, executor: Executor, pool: PoolRecord, vocabulary: int, slots: Slots | None = None
    ) -> None:
        self._executor = executor
        self._binding = executor.session.io_binding()
        self._pool = self._bind_pool(pool)
        self._slots = slots
        for name, array in ((STORE, slots.weights), (INDEX, slots.index)) if slots else ():
            self._binding.bind_input(name, "cpu", 0, array.dtype.type, array.shape, array.ctypes.data)
        self._feed = np.empty(0, np.int64)
        """All the integer inputs, end to end."""
        self._kept = self._logits = np.empty((KEPT_ROWS, vocabulary), np.float32)
        self._shape: tuple[int, int, int, int] | None = None

    def run(self, chunks: Sequence[Chunk[TokenSequence]]) -> Array:
        ids: list[int] = []
        positions: list[int] = []
        owners: list[int] = []
        rows: list[int] = []
        tables: list[int] = []
        slots: list[int] = []
        width = max([len(chunk.sequence.blocks) for chunk in chunks])
        for index, chunk in enumerate(chunks):
            sequence, start, stop = chunk.sequence, chunk.start, chunk.stop
            ids += sequence.tokens[start:stop]
            positions += range(start, stop)
            owners += [index] * (stop - start)
            rows += range(len(ids) - chunk.rows, len(ids))
            tables += sequence.blocks
            tables += [0] * (width - len(sequence.blocks))
            if self._slots:
                slots += [sequence.slot] * (stop - start)
        shape = len(ids), len(rows), len(chunks), width
        if shape != self._shape:
            self._shape = None
            self._bind_step(*shape)
            self._shape = shape
        self._feed[:] = ids + positions + owners + rows + tables + slots
        self._executor.run_bound(self._binding)
        return self._logits

    def _bind_step(self, tokens: int, rows: int, sequences: int, width: int) -> None:
        shapes = {
            step.INPUT_IDS: [tokens],
            step.POSITIONS: [tokens],
            step.SEQUENCES: [tokens],
            step.LOGIT_ROWS: [rows],
            step.BLOCK_TABLES: [sequences, width],
            **({SLOTS: [tokens]} if self._slots else {}),
        }
        self._feed = np.empty(sum(map(math.prod, shapes.values())), np.int64)
        address = self._feed.ctypes.data
        for name, shape in shapes.items():
            self._binding.bind_input(name, "cpu", 0, np.int64, shape, address)
            address += math.prod(shape) * self._feed.itemsize
        wanted = [rows, self._kept.shape[1]]
        self._logits = self._kept[:rows] if rows <= KEPT_ROWS else np.empty(wanted, np.float32)
        self._binding.bind_output(step.LOGITS, "cpu", 0, np.float32, wanted, self._logits.ctypes.data)

    def _bind_pool(self, pool: PoolRecord) -> Array:
        parts, size = [], 0
        for each in self._executor.session.get_inputs():
            if each.name.startswith(step.POOL_IN):
                shape, (kind, item_bytes) = [pool.blocks, *each.shape[1:]], POOL_TYPES[each.type]
                parts.append((each.name, kind, shape, size))
                size += -(-math.prod(shape) * item_bytes // mmap.PAGESIZE) * mmap.PAGESIZE
        memory = _reserve(size, pool)
        for name, kind, shape, offset in parts:
            place = "cpu", 0, kind, shape, memory.ctypes.data + offset
            self._binding.bind_input(name, *place)
            self._binding.bind_output(step.POOL_OUT + name.removeprefix(step.POOL_IN), *place)
        return memory


def _reserve(size: int, pool: PoolRecord) -> Array:
    """Zeros that take memory only once written. One mapping, so that the system judges the pool as a whole."""
    try:
        memory = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    except (OSError, OverflowError) as error:
        raise RunError(
            f"this machine cannot map a KV pool of {format_bytes(size)} ({pool.blocks:,} blocks): {error}. "
            "Compile with a smaller `memory` or `blocks` under `page_kv`"
        ) from None
    # With huge pages, the first token would take 2 MiB for each tensor. A kernel without them refuses the advice.
    with suppress(AttributeError, OSError):
        memory.madvise(mmap.MADV_NOHUGEPAGE)
    return np.frombuffer(memory, np.uint8)


class UnpagedStepper:
    """For a graph without a pool: runs each sequence that wants logits from its start."""

    def __init__(self, executor: Executor, vocabulary: int, slots: Slots | None = None) -> None:
        self._slots = slots
        self._executor = executor
        self._vocabulary = vocabulary

    def run(self, chunks: Sequence[Chunk[TokenSequence]]) -> Array:
        parts = [np.empty((0, self._vocabulary), np.float32)]
        for chunk in chunks:
            if chunk.rows:
                positions = np.arange(chunk.stop, dtype=np.int64)
                feed = {
                    step.INPUT_IDS: np.array(chunk.sequence.tokens[: chunk.stop], np.int64),
                    step.POSITIONS: positions,
                    step.LOGIT_ROWS: positions[-chunk.rows :],
                }
                if slots := self._slots:
                    own = np.full(chunk.stop, chunk.sequence.slot, np.int64)
                    feed |= {SLOTS: own, STORE: slots.weights, INDEX: slots.index}
                try:
                    parts.append(self._executor.run(feed)[step.LOGITS])
                except InputError as error:
                    raise RunError(str(error)) from error
        return np.concatenate(parts)
