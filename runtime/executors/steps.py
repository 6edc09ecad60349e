"""A decoder's steps in an ONNX Runtime session, on buffers that stay bound to it, on the host or on a GPU."""

from __future__ import annotations

import math
import mmap
from collections.abc import Callable
from contextlib import suppress
from functools import lru_cache
from typing import Protocol

import numpy as np
import onnxruntime

from tensorsmith import decoder as step
from tensorsmith.adapters import INDEX, STORE
from tensorsmith.decoder import PoolRecord
from tensorsmith.errors import RunError
from tensorsmith.runtime.adapters.slots import Slots
from tensorsmith.runtime.executors.base import Feed, StepShape
from tensorsmith.signature import Array, Batch
from tensorsmith.units import format_bytes

KEPT_ROWS = 64
"""Logits of up to this many rows go to one buffer, which spares a step its page faults."""
FLOAT, INT64 = 1, 7
POOL_TYPES = {
    "tensor(float)": (FLOAT, 4),
    "tensor(uint8)": (2, 1),
    "tensor(int8)": (3, 1),
    "tensor(float16)": (10, 2),
}
"""ONNX's number for each type, and its bytes."""
SMALLER_POOL = "Compile with a smaller `memory` or `blocks` under `page_kv`"


class Session(Protocol):
    session: onnxruntime.InferenceSession

    def run_bound(self, binding: onnxruntime.IOBinding) -> None: ...


class StepMemory(Protocol):
    """Where the tensors of a step lie. It owns them, and gives the address at which the session finds each."""

    place: tuple[str, int]
    """The device's kind and index."""

    @property
    def run_bound(self) -> Callable[[onnxruntime.IOBinding], None]:
        """Runs the session on the last `feed`, and leaves its answer in the last `logits`."""

    def pool(self, size: int, record: PoolRecord) -> int: ...

    def adapters(self, slots: Slots) -> dict[str, int]: ...

    def feed(self, shape: StepShape, count: int) -> tuple[Array, int]: ...

    def logits(self, rows: int) -> tuple[Array, int]: ...


class HostMemory:
    """The session reads and writes the very arrays that the caller sees."""

    place = "cpu", 0

    def __init__(self, executor: Session, vocabulary: int) -> None:
        self.run_bound = executor.run_bound
        self._kept = np.empty((KEPT_ROWS, vocabulary), np.float32)
        self._kept_address = self._kept.ctypes.data
        self._feed, self._feed_address = np.empty(0, np.int64), 0

    def pool(self, size: int, record: PoolRecord) -> int:
        """Zeros that take memory only once written. One mapping, so that the system judges the pool as a whole."""
        try:
            self._pool = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
        except (OSError, OverflowError) as error:
            raise RunError(
                f"this machine cannot map a KV pool of {format_bytes(size)} ({record.blocks:,} blocks): {error}. "
                + SMALLER_POOL
            ) from None
        # With huge pages, the first token would take 2 MiB for each tensor. A kernel without them refuses the advice.
        with suppress(AttributeError, OSError):
            self._pool.madvise(mmap.MADV_NOHUGEPAGE)
        return np.frombuffer(self._pool, np.uint8).ctypes.data

    def adapters(self, slots: Slots) -> dict[str, int]:
        return {STORE: slots.weights.ctypes.data, INDEX: slots.index.ctypes.data}

    def feed(self, shape: StepShape, count: int) -> tuple[Array, int]:
        if count > len(self._feed):
            feed = np.empty(2 * count, np.int64)
            self._feed, self._feed_address = feed, feed.ctypes.data
        return self._feed[:count], self._feed_address

    def logits(self, rows: int) -> tuple[Array, int]:
        if rows <= KEPT_ROWS:
            return self._kept[:rows], self._kept_address
        logits = np.empty((rows, self._kept.shape[1]), np.float32)
        return logits, logits.ctypes.data


class BoundSteps:
    """Binds the pool and the adapters once, and the other inputs again only when their shapes change.

    The graph may be one leg of a split, which has only some of a step's inputs and may have no pool.
    """

    def __init__(
        self,
        executor: Session,
        pool: PoolRecord,
        vocabulary: int,
        slots: Slots | None,
        memory: StepMemory | None = None,
    ) -> None:
        session = executor.session
        self._memory = memory or HostMemory(executor, vocabulary)
        self._run = self._memory.run_bound
        self._binding = session.io_binding()
        # Drafts change a step's shape often, and the Python wrapper would be most of what binding it takes.
        self._bare = self._binding._iobinding
        self._device = onnxruntime.OrtDevice.make(*self._memory.place)._get_c_device()
        self._inputs = {each.name for each in session.get_inputs()}
        outputs = [each.name for each in session.get_outputs()]
        self._gives_logits = step.LOGITS in outputs
        self._gives = [name for name in outputs if name != step.LOGITS and not name.startswith(step.POOL_OUT)]
        # The binding lists its outputs in the order in which they were first bound.
        for name in self._gives:
            self._binding.bind_output(name)
        self._bind_pool(session, pool)
        self._slots = slots
        if slots and STORE in self._inputs:
            addresses = self._memory.adapters(slots)
            for name, array in ((STORE, slots.weights), (INDEX, slots.index)):
                self._bind_input(name, array.dtype.type, list(array.shape), addresses[name])
        self._feed: Array = np.empty(0, np.int64)
        self._logits: Array = np.empty((0, vocabulary), np.float32)
        self._shape: StepShape | None = None

    def run(self, shape: StepShape, feed: Feed) -> Array:
        if shape != self._shape:
            self._shape = None
            self._bind_step(shape)
            self._shape = shape
        self._feed[:] = feed
        self._run(self._binding)
        return self._logits

    def run_leg(self, shape: StepShape, feed: Feed, given: Batch) -> Batch:
        """Every output but the pool, on the host, and valid until the next call.

        `feed` is that of the whole step, and `given` is what the previous leg gave.
        """
        held = {name: np.require(array, requirements="C") for name, array in given.items()}
        for name in held.keys() & self._inputs:
            self._binding.bind_cpu_input(name, held[name])
        # Or the session would write into the last step's tensor, whatever its shape.
        for name in self._gives:
            self._binding.bind_output(name)
        logits = self.run(shape, feed)
        values = self._binding.get_outputs_as_ortvaluevector()
        outputs = {name: values[place].numpy() for place, name in enumerate(self._gives)}
        return outputs | {step.LOGITS: logits} if self._gives_logits else outputs

    def _bind_step(self, shape: StepShape) -> None:
        count, inputs = _lay_out(shape, self._slots is not None)
        self._feed, start = self._memory.feed(shape, count)
        for name, sizes, offset in inputs:
            if name in self._inputs:
                self._bare.bind_input(name, self._device, INT64, sizes, start + offset)
        if self._gives_logits:
            self._logits, address = self._memory.logits(shape.rows)
            self._bare.bind_output(step.LOGITS, self._device, FLOAT, self._logits.shape, address)

    def _bind_input(self, name: str, kind: type | int, shape: list[int], address: int) -> None:
        if name in self._inputs:
            self._binding.bind_input(name, *self._memory.place, kind, shape, address)

    def _bind_pool(self, session: onnxruntime.InferenceSession, pool: PoolRecord) -> None:
        parts, size = [], 0
        for each in session.get_inputs():
            if each.name.startswith(step.POOL_IN):
                shape, (kind, item_bytes) = [pool.blocks, *each.shape[1:]], POOL_TYPES[each.type]
                parts.append((each.name, kind, shape, size))
                size += -(-math.prod(shape) * item_bytes // mmap.PAGESIZE) * mmap.PAGESIZE
        start = self._memory.pool(size, pool) if parts else 0
        for name, kind, shape, offset in parts:
            place = *self._memory.place, kind, shape, start + offset
            self._binding.bind_input(name, *place)
            self._binding.bind_output(step.POOL_OUT + name.removeprefix(step.POOL_IN), *place)


@lru_cache(maxsize=4096)
def _lay_out(shape: StepShape, adapters: bool) -> tuple[int, list[tuple[str, list[int], int]]]:
    """How many numbers a feed has, and each input's name, shape and offset in bytes."""
    count, inputs = 0, []
    for name, sizes in shape.inputs(adapters=adapters).items():
        inputs.append((name, sizes, count * np.int64().itemsize))
        count += math.prod(sizes)
    return count, inputs
