"""A `Device` in the host's memory, on which an executor's own logic runs without a GPU."""

from __future__ import annotations

import ctypes
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import numpy as np

from tensorsmith.runtime.gpu.device import Allocation
from tensorsmith.signature import Array


class HostDevice:
    """A download arrives only at `synchronize`, so that code which does not wait fails here as on a GPU."""

    kind = "cpu"
    index = 0
    stream = 0

    def __init__(self) -> None:
        self._arriving: list[tuple[Array, bytes]] = []

    def working(self, label: str) -> AbstractContextManager[object]:
        return nullcontext()

    def allocate(self, size: int) -> Allocation:
        memory = np.zeros(max(size, 1), np.uint8)
        return Allocation(memory.ctypes.data, size, memory)

    def pinned(self, size: int) -> Array:
        return np.empty(size, np.uint8)

    def upload(self, address: int, source: Array) -> None:
        ctypes.memmove(address, source.ctypes.data, source.nbytes)

    def download(self, target: Array, address: int) -> None:
        self._arriving.append((target, ctypes.string_at(address, target.nbytes)))

    def synchronize(self) -> None:
        arrived, self._arriving = self._arriving, []
        for target, content in arrived:
            ctypes.memmove(target.ctypes.data, content, len(content))

    def capture(self, enqueue: Callable[[], object]) -> Callable[[], None]:
        def replay() -> None:
            enqueue()

        return replay

    def stats(self) -> dict[str, Any]:
        return {"gpu": None}
