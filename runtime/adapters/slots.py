"""The memory that a graph reads adapters from, and which adapter lies in each slot of it."""

from __future__ import annotations

import itertools
import mmap
import sys
import weakref
from collections.abc import Collection, Iterable
from contextlib import suppress
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from tensorsmith.adapters import AdapterRecord
from tensorsmith.errors import RunError
from tensorsmith.runtime.adapters.packed import DTYPES, Packed
from tensorsmith.runtime.tables.pages import HUGE_PAGE
from tensorsmith.units import format_bytes

MAP_NORESERVE = 0x4000 if sys.platform == "linux" else 0
"""Slots are sized for `max_rank` on every layer, and mostly stay untouched."""


@dataclass(slots=True)
class Usage:
    rows: int = 0


@dataclass(slots=True)
class Traffic:
    fills: int = 0
    evictions: int = 0


class Fill(NamedTuple):
    number: int
    """Counts up from 1."""
    slot: int
    elements: int
    """How much of the slot's weights it wrote. It wrote all of the slot's index."""


@dataclass(eq=False)
class Adapter:
    """One version of a name. Whoever holds it can run it, whatever has become of the name."""

    name: str
    packed: Packed
    version: int
    """Given once in an engine's life."""
    usage: Usage
    """Shared by all versions of the name."""
    last_used: int = 0


class Slots:
    """One thread at a time may call `place`. It can be interrupted anywhere: a slot has a tenant only while whole."""

    def __init__(self, record: AdapterRecord, count: int, traffic: Traffic) -> None:
        dtype = DTYPES[record.format]
        size = count * record.capacity * dtype.itemsize
        try:
            flags = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | MAP_NORESERVE
            self._memory = mmap.mmap(-1, size + 2 * HUGE_PAGE, flags=flags)
        except (OSError, OverflowError) as error:
            raise RunError(
                f"this machine cannot map {format_bytes(size)} for {count} adapters: {error}. "
                "Compile with a smaller `resident` or `max_rank` under `adapters`"
            ) from None
        self._advise("MADV_NOHUGEPAGE", 0, len(self._memory))
        whole = np.frombuffer(self._memory, np.uint8)
        self._origin = -whole.ctypes.data % HUGE_PAGE
        self.weights = whole[self._origin :][:size].view(dtype).reshape(count, record.capacity)
        self.index = np.zeros((count, len(record.sites), 2), np.int64)
        self.count = count
        self._traffic = traffic
        self._tenants: dict[weakref.ref[Adapter], int] = {}
        self._touched = [0] * count
        """The bytes from each slot's start that may be in memory."""
        self._clock = itertools.count(1)
        self._fills: dict[int, Fill] = {}
        self._last_fill = 0

    def changes(self, since: int) -> list[Fill]:
        """For whoever keeps a copy: the last fill of each slot, where its `number` is above `since`, in order."""
        if since >= self._last_fill:
            return []
        return sorted(fill for fill in self._fills.copy().values() if fill.number > since)

    def tenants(self) -> dict[Adapter, int]:
        return {adapter: slot for held, slot in self._tenants.copy().items() if (adapter := held())}

    def holds(self, adapter: Adapter) -> bool:
        return weakref.ref(adapter) in self._tenants

    def find(self, adapters: Iterable[Adapter]) -> list[int] | None:
        """Their slots, if all have one. This counts as a use."""
        found, now = [], next(self._clock)
        for adapter in adapters:
            if (slot := self._tenants.get(weakref.ref(adapter))) is None:
                return None
            adapter.last_used = now
            found.append(slot)
        return found

    def place(self, adapters: Collection[Adapter], pinned: Iterable[Adapter] = ()) -> list[int] | None:
        """Their slots, once each has one. None, with nothing changed, if they do not fit beside `pinned`."""
        if (found := self.find(adapters)) is not None:
            return found
        tenants = self.tenants()
        staying = {*adapters, *(each for each in pinned if each in tenants)}
        if len(staying) > self.count:
            return None
        self._tenants = {weakref.ref(adapter): slot for adapter, slot in tenants.items()}
        # The lowest first, which an adapter that is gone may already have touched.
        free = sorted(set(range(self.count)) - set(tenants.values()), reverse=True)
        for adapter in adapters:
            if adapter in tenants:
                continue
            if not free:
                oldest = min(tenants.keys() - staying, key=lambda each: each.last_used)
                del self._tenants[weakref.ref(oldest)]
                free.append(tenants.pop(oldest))
                self._traffic.evictions += 1
            slot = tenants[adapter] = free.pop()
            self.overwrite(slot, adapter.packed)
            self._tenants[weakref.ref(adapter)] = slot
            self._traffic.fills += 1
        return self.find(adapters)

    def overwrite(self, slot: int, packed: Packed) -> None:
        """Takes no note of a tenant, so only a copy that follows other slots' `changes` may call it from outside."""
        stride, size = self.weights.strides[0], packed.data.nbytes
        start = slot * stride
        if size >= HUGE_PAGE:
            # The huge pages that it fills at least half of.
            first, last = (round(edge / HUGE_PAGE) * HUGE_PAGE for edge in (start, start + size))
            self._advise("MADV_HUGEPAGE", self._origin + first, self._origin + last)
            size = min(max(size, last - start), stride)
        if size < self._touched[slot]:
            first = self._origin + -(-(start + size) // mmap.PAGESIZE) * mmap.PAGESIZE
            last = self._origin + (start + self._touched[slot]) // mmap.PAGESIZE * mmap.PAGESIZE
            self._advise("MADV_NOHUGEPAGE", first, last)
            self._advise("MADV_DONTNEED", first, last)
        self._touched[slot] = size
        packed.copy_to(self.weights[slot])
        self.index[slot] = packed.index
        self._last_fill += 1
        self._fills[slot] = Fill(self._last_fill, slot, packed.data.nbytes // self.weights.itemsize)

    def _advise(self, advice: str, start: int, stop: int) -> None:
        # A system without huge pages lacks or refuses that advice.
        with suppress(AttributeError, OSError):
            if start < stop:
                self._memory.madvise(getattr(mmap, advice), start, stop - start)
