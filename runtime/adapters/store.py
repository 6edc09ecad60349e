"""An engine's adapters by name: registering them, and choosing among them for a call."""

from __future__ import annotations

import difflib
import heapq
import itertools
import reprlib
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from tensorsmith.adapters import AdapterRecord
from tensorsmith.errors import CLOSED, AdapterError, InputError, RunError
from tensorsmith.runtime.adapters.packed import Packed
from tensorsmith.runtime.adapters.slots import Adapter, Slots, Traffic, Usage
from tensorsmith.signature import Array

Choice = str | Sequence[str | None] | Array | None
"""One name for a whole call, or a name or None for each row."""

MOST_ADAPTERS = 30_000
"""Each takes a mapping, of which Linux gives a process 65,530."""
NO_ADAPTERS = "this engine has no adapters. Add `adapters: {mode: switch}` to its recipe, and compile again"
MOST_LISTED = 20
MOST_COUNTED = 100


def refuse_any(choice: object) -> None:
    """For an engine without adapters."""
    if choice is not None and (
        not isinstance(choice, list | tuple | np.ndarray)
        or any(each is not None for each in np.array(choice, object).flat)
    ):
        raise InputError(f"adapters={reprlib.repr(choice)} was given, and {NO_ADAPTERS}")


class Store:
    """Safe to call from many threads with no lock: a name changes by one assignment, and a version never does."""

    def __init__(self, record: AdapterRecord, adapters: Mapping[str, Packed]) -> None:
        """With a router, `adapters` are its heads, in order."""
        self.record = record
        self.heads = {name: number for number, name in enumerate(adapters)} if record.routed else {}
        self.base = Usage()
        self._traffic = Traffic()
        # One slot beyond the heads lets a head be replaced, and any other adapter run.
        self._count = max(record.resident, len(self.heads) + 1)
        self._slots: Slots | None = Slots(record, self._count, self._traffic)
        self._versions = itertools.count()
        self._named: dict[str, Adapter] = {}
        self._loads = 0
        for name, packed in adapters.items():
            self._named[name] = self.version(name, packed)

    @property
    def slots(self) -> Slots:
        if (slots := self._slots) is None:
            raise RunError(CLOSED)
        return slots

    def names(self) -> list[str]:
        return list(self._named)

    def version(self, name: str, packed: Packed) -> Adapter:
        """A new one, which `register` puts in service."""
        old = self._named.get(name)
        if old is None and len(self._named) >= MOST_ADAPTERS:
            raise AdapterError(f"an engine holds at most {MOST_ADAPTERS:,} adapters. Unload some")
        return Adapter(name, packed, next(self._versions), old.usage if old else Usage())

    def register(self, adapter: Adapter) -> None:
        self._named[adapter.name] = adapter
        self._loads += 1
        if self._slots is None:
            self._named.clear()
            raise RunError(CLOSED)

    def unload(self, name: str) -> None:
        if self.get(name).name in self.heads:
            raise AdapterError(
                f"adapter {name!r} is one of the router's heads, so it cannot be unloaded. Replace it with "
                "`load_adapter`, or compile without it"
            )
        self._named.pop(name, None)

    def get(self, name: object) -> Adapter:
        if isinstance(name, str) and (adapter := self._named.get(name)):
            return adapter
        if self._slots is None:
            raise RunError(CLOSED)
        if not isinstance(name, str):
            raise InputError(f"an adapter is given by its name, a string; got {reprlib.repr(name)}")
        names = self.names()
        nearest = difflib.get_close_matches(name[:200], names, 3)
        listed = list(dict.fromkeys(nearest + names[:MOST_LISTED]))[:MOST_LISTED]
        more = f" and {len(names) - len(listed):,} more" if len(names) > len(listed) else ""
        known = f"The known ones are {', '.join(map(repr, listed))}{more}" if names else "None is loaded"
        raise AdapterError(f"there is no adapter {str(name[:200])!r}. {known}. `load_adapter` adds one")

    def choose(self, choice: object, count: int, unit: str) -> list[Adapter | None]:
        """For each of `count` rows or prompts, the version that is in service now."""
        choice = choice.tolist() if isinstance(choice, np.ndarray) else choice
        if choice is None or isinstance(choice, str):
            return [None if choice is None else self.get(choice)] * count
        if not isinstance(choice, Sequence) or isinstance(choice, bytes):
            raise InputError(
                f"adapters must be a name, or a list with a name or None for each {unit}; got {reprlib.repr(choice)}"
            )
        if len(choice) != count:
            raise InputError(
                f"adapters has length {len(choice)}, for {count} {unit}{'s' * (count != 1)}. "
                f"Give one name, or a name or None for each {unit}"
            )
        try:
            found = {name: None if name is None else self.get(name) for name in dict.fromkeys(choice)}
        except TypeError:
            found = {name: self.get(name) for name in choice if name is not None}
        return [found[name] for name in choice]

    def count(self, adapter: Adapter | None, rows: int) -> None:
        (adapter.usage if adapter else self.base).rows += rows

    def stats(self) -> dict[str, Any]:
        named = self._named.copy()
        resident = slots.tenants() if (slots := self._slots) else {}
        busiest = {*heapq.nlargest(MOST_COUNTED, named, lambda name: named[name].usage.rows), *self.heads}
        return {
            "adapters_registered": len(named),
            "adapters_resident": len(resident),
            "adapter_slots": self._count,
            "adapter_loads": self._loads,
            "adapter_fills": self._traffic.fills,
            "adapter_evictions": self._traffic.evictions,
            "adapter_resident_bytes": sum(each.packed.data.nbytes for each in resident),
            "adapter_stored_bytes": sum(each.packed.data.nbytes for each in named.values()),
            "adapter_rows": {name: each.usage.rows for name, each in named.items() if name in busiest},
            "base_rows": self.base.rows,
        }

    def close(self) -> None:
        """Calls in flight keep what they hold."""
        self._slots = None
        self._named.clear()
