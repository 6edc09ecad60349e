"""Which blocks of the KV cache are free, in use, or kept for the prefix that they hold."""

from __future__ import annotations

import itertools
from collections import OrderedDict
from collections.abc import Hashable, Sequence
from typing import NamedTuple

Key = tuple[Hashable, int, tuple[int, ...]]
"""A namespace, the serial of the block before (0 for none), and a full block's tokens. Keys are compared whole and
no serial is given twice, so equal keys mean equal prefixes."""


class Entry(NamedTuple):
    block: int
    serial: int


class BlockPool:
    """A block is written only by the one sequence that took it, and only until it is published."""

    def __init__(self, blocks: int, block_size: int) -> None:
        self.blocks = blocks
        self.block_size = block_size
        self.holders: dict[int, int] = {}
        """How many sequences hold each block in use."""
        self.idle: OrderedDict[int, None] = OrderedDict()
        """Published blocks that nobody holds, the least recently used first."""
        self._freed: list[int] = []
        self._touched = 0
        self._entries: dict[Key, Entry] = {}
        self._keys: dict[int, Key] = {}
        self._serials = itertools.count(1)

    @property
    def available(self) -> int:
        return self.blocks - len(self.holders)

    def take(self) -> int:
        """One of the available blocks: memory that is already resident if any is free, a cached prefix last."""
        if self._freed:
            block = self._freed.pop()
        elif self._touched < self.blocks:
            block = self._touched
            self._touched += 1
        else:
            block, _ = self.idle.popitem(last=False)
            self.withdraw(block)
        self.holders[block] = 1
        return block

    def find(self, key: Key) -> Entry | None:
        return self._entries.get(key)

    def share(self, block: int) -> None:
        self.idle.pop(block, None)
        self.holders[block] = self.holders.get(block, 0) + 1

    def publish(self, block: int, key: Key) -> int:
        """Offers a full block to other sequences, unless its twin is on offer. Returns the prefix's serial."""
        if key not in self._entries:
            self._entries[key] = Entry(block, next(self._serials))
            self._keys[block] = key
        return self._entries[key].serial

    def withdraw(self, block: int) -> None:
        """Takes a block that is not idle off offer."""
        if block in self._keys:
            del self._entries[self._keys.pop(block)]

    def release(self, table: Sequence[int]) -> None:
        # From the end, so that a prefix is evicted after what continues it.
        for block in reversed(table):
            self.holders[block] -= 1
            if self.holders[block]:
                continue
            del self.holders[block]
            if block in self._keys:
                self.idle[block] = None
            else:
                self._freed.append(block)
