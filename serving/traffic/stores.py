"""Where cached values live, the keys that name them, and the store in this process."""

from __future__ import annotations

import math
import re
import time
from collections import OrderedDict
from collections.abc import Callable
from typing import Protocol
from urllib.parse import quote

from tensorsmith.serving.calls import Refusal

ENTRY_BYTES = 256
"""What Python adds to a key and its value."""
PLAIN = re.compile(r"[A-Za-z0-9_.~-]*")
"""Text that percent-encoding leaves as it is."""


def key_of(*parts: str | None) -> str:
    """Percent-encoding leaves no colon in a part, so different parts give different keys. Absent is empty."""
    texts = [part or "" for part in parts]
    if not PLAIN.fullmatch("".join(texts)):
        texts = [quote(text, safe="", errors="surrogatepass") for text in texts]
    return ":".join(["tensorsmith", *texts])


class StoreDownError(Exception):
    """The store did not answer in time, or is not being asked."""


class Store(Protocol):
    """Each call but `leave` may raise `StoreDownError`. Calls take effect in the order in which they are made."""

    async def get(self, key: str, renew: float | None = None, deadline: float = math.inf) -> bytes | None:
        """With `renew`, a value that is found lives that many seconds from now.

        It leaves the caller most of the time until `deadline`, which is on the event loop's clock.
        """

    async def put(self, key: str, value: bytes, ttl: float) -> None: ...

    def leave(self, key: str, value: bytes, ttl: float) -> None:
        """`put`, without waiting, for a value that may be lost."""

    async def swap(self, key: str, value: bytes) -> bytes | None:
        """Replaces a value and returns it, in one step. Where there is none, nothing is written."""


class LocalStore:
    """For one event loop. The least recently used make room."""

    def __init__(self, memory: int, clock: Callable[[], float] = time.monotonic) -> None:
        self._memory, self._clock = memory, clock
        self._entries: OrderedDict[str, tuple[bytes, float]] = OrderedDict()
        self.held = 0

    async def get(self, key: str, renew: float | None = None, deadline: float = math.inf) -> bytes | None:
        if (entry := self._live(key)) is None:
            return None
        if renew is not None:
            self._entries[key] = entry[0], self._clock() + renew
        self._entries.move_to_end(key)
        return entry[0]

    async def put(self, key: str, value: bytes, ttl: float) -> None:
        if _size(key, value) > self._memory:
            raise Refusal(413, "this is larger than the whole cache. Send less, or raise its `memory`")
        self.leave(key, value, ttl)

    def leave(self, key: str, value: bytes, ttl: float) -> None:
        self._drop(key)
        if (size := _size(key, value)) > self._memory:
            return
        self._entries[key] = value, self._clock() + ttl
        self.held += size
        while self.held > self._memory:
            self._drop(next(iter(self._entries)))

    async def swap(self, key: str, value: bytes) -> bytes | None:
        if (entry := self._live(key)) is None:
            return None
        self.leave(key, value, entry[1] - self._clock())
        return entry[0]

    def _live(self, key: str) -> tuple[bytes, float] | None:
        entry = self._entries.get(key)
        if entry and entry[1] <= self._clock():
            self._drop(key)
            return None
        return entry

    def _drop(self, key: str) -> None:
        if entry := self._entries.pop(key, None):
            self.held -= _size(key, entry[0])


def _size(key: str, value: bytes) -> int:
    return len(key) + len(value) + ENTRY_BYTES
