"""Counts the processor's cache misses in some processes, with Linux's `perf_event_open`.

Not executed with hardware counters: it is tested with one of the kernel's software counters.
"""

from __future__ import annotations

import ctypes
import errno
import os
import platform
import struct
import sys
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import NamedTuple

from tensorsmith.runtime.numa.policy import LIBC, check

CALLS = {"x86_64": 298, "aarch64": 241, "riscv64": 241, "ppc64le": 319, "s390x": 331}
ATTRIBUTES = struct.Struct("=IIQQQQQ16x")
"""The first version of `perf_event_attr`: type, size, config, period, sample type, read format and flags."""
READING = struct.Struct("=QQQ")
WITH_TIMES = 1 | 2
FLAG_BITS = 1, 5, 6
"""`inherit`, `exclude_kernel` and `exclude_hv`. Counting user code alone needs no privilege on most systems."""
CLOSE_ON_EXEC = 8
NO_COUNTERS = "this machine has no such hardware counters, as is usual in a virtual machine"
REFUSED = (
    "the system forbids them. Set kernel.perf_event_paranoid to 2 or less, or add the capability PERFMON"
)
REASONS = {
    **dict.fromkeys((errno.ENOENT, errno.ENODEV, errno.EOPNOTSUPP, errno.EINVAL), NO_COUNTERS),
    **dict.fromkeys((errno.EACCES, errno.EPERM), REFUSED),
    errno.ENOSYS: "this system has no perf_event_open",
}


class Event(NamedTuple):
    type: int
    config: int


CACHE_EVENTS = {
    "cache_references": Event(0, 2),
    "cache_misses": Event(0, 3),
    "tlb_misses": Event(3, 3 | 1 << 16),
}
"""The first two are mostly of the last level. The third is reads that missed in the data's address cache."""


class Counters:
    """Counts from now on, in every thread of `processes` and in those that they start."""

    def __init__(self, processes: Iterable[int], events: Mapping[str, Event] = CACHE_EVENTS) -> None:
        self._files: dict[str, list[int]] = {}
        self._missing: dict[str, str] = {}
        threads = [int(task.name) for each in processes for task in Path(f"/proc/{each}/task").glob("*")]
        for name, event in events.items():
            files = self._files[name] = []
            for thread in threads or [0]:
                try:
                    files.append(_open(event, thread))
                except ProcessLookupError:
                    continue
                except OSError as error:
                    self._missing[name] = REASONS.get(
                        error.errno or 0, f"opening one failed: {error.strerror}"
                    )
                    break

    def read(self) -> tuple[dict[str, int], dict[str, str]]:
        """The counts, and why each of the other events has none."""
        counts, missing = {}, dict(self._missing)
        for name in (name for name in self._files if name not in missing):
            readings = [READING.unpack(os.read(file, READING.size)) for file in self._files[name]]
            # With more events than counters they take turns, and each stands for the time that it missed.
            if scaled := [count * enabled // running for count, enabled, running in readings if running]:
                counts[name] = sum(scaled)
            else:
                missing[name] = "other programs held all of the processor's counters"
        return counts, missing

    def close(self) -> None:
        while self._files:
            for file in self._files.popitem()[1]:
                os.close(file)


def _open(event: Event, thread: int) -> int:
    if sys.platform != "linux" or platform.machine() not in CALLS:
        raise OSError(errno.ENOSYS, os.strerror(errno.ENOSYS))
    flags = sum(1 << (bit if sys.byteorder == "little" else 63 - bit) for bit in FLAG_BITS)
    attributes = ATTRIBUTES.pack(event.type, ATTRIBUTES.size, event.config, 0, 0, WITH_TIMES, flags)
    any_cpu = no_group = -1
    numbers = map(ctypes.c_long, (thread, any_cpu, no_group, CLOSE_ON_EXEC))
    file: int = LIBC.syscall(
        ctypes.c_long(CALLS[platform.machine()]), ctypes.create_string_buffer(attributes), *numbers
    )
    check(file)
    return file
