"""A range of addresses that starts on a huge page, and what may be mapped there."""

from __future__ import annotations

import ctypes
import mmap
import os
import weakref
from contextlib import suppress
from pathlib import Path

from tensorsmith.runtime.numa.policy import LIBC, check
from tensorsmith.runtime.threads import read_text

HUGE_PAGE = 2 << 20
SETTING = Path("/sys/kernel/mm/transparent_hugepage/enabled")
MAP_FIXED = 0x10
MADV_DONTFORK, MADV_HUGEPAGE = 10, 14
MADV_COLLAPSE = 25
"""Since Linux 6.1. It gives shared memory huge pages even where `shmem_enabled` is `never`, the usual setting."""
PRIVATE = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS
WRITABLE = mmap.PROT_READ | mmap.PROT_WRITE

_mmap = ctypes.CFUNCTYPE(
    ctypes.c_ssize_t, ctypes.c_size_t, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_long, use_errno=True
)(("mmap", LIBC))


def has_huge_pages() -> bool:
    return (setting := read_text(SETTING)) != "" and "[never]" not in setting


class Pages:
    """Stays mapped, and keeps what is in `held`, until the last view of it has gone."""

    def __init__(self, size: int) -> None:
        self.size = size
        self._length = max(size, 1)
        reserved = self._length + HUGE_PAGE
        start = _mmap(0, reserved, 0, PRIVATE, -1, 0)
        check(-(start == -1))
        self.address: int = start + -start % HUGE_PAGE
        self.held: list[object] = []
        owner = (ctypes.c_ubyte * size).from_address(self.address)
        weakref.finalize(owner, _unmap, start, reserved, self.held).atexit = False
        self.view = memoryview(owner).cast("B")

    def map_private(self) -> bool:
        """Says whether huge pages were to be had."""
        self._map(WRITABLE, PRIVATE, -1)
        return self.size >= HUGE_PAGE and has_huge_pages() and self._advise(MADV_HUGEPAGE, self.size)

    def map_to_fill(self, file: int) -> bool:
        """Gives the empty `file` its memory now, so that a lack of it is an error and not a signal later on."""
        os.ftruncate(file, self.size)
        self._map(WRITABLE, mmap.MAP_SHARED, file)
        # A child that had this mapping would keep the file from being sealed.
        self._advise(MADV_DONTFORK, self.size)
        if has_huge_pages():
            # Only a range with a page in it is collapsed, and an almost empty one costs no copy.
            for offset in range(0, self.size, HUGE_PAGE):
                os.pwrite(file, b"\0", offset)
        huge = self.collapse()
        os.posix_fallocate(file, 0, self.size)
        return huge

    def map_to_read(self, file: int) -> None:
        """With every page in place, so that no lookup faults and resident memory does not creep."""
        self._map(mmap.PROT_READ, mmap.MAP_SHARED | mmap.MAP_POPULATE, file)

    def protect(self) -> None:
        check(LIBC.mprotect(ctypes.c_size_t(self.address), ctypes.c_size_t(self._length), mmap.PROT_READ))

    def collapse(self) -> bool:
        """Puts a mapped file on huge pages, unless it is on them already, and says whether it now is."""
        whole = self.size - self.size % HUGE_PAGE
        if not (whole and has_huge_pages()):
            return False
        self._advise(MADV_HUGEPAGE, whole)
        # A page that is busy for a moment fails the first try.
        return any(self._advise(MADV_COLLAPSE, whole) for _ in range(3))

    def _map(self, protection: int, flags: int, file: int) -> None:
        check(-(_mmap(self.address, self._length, protection, flags | MAP_FIXED, file, 0) == -1))

    def _advise(self, advice: int, length: int) -> bool:
        with suppress(OSError):
            check(LIBC.madvise(ctypes.c_size_t(self.address), ctypes.c_size_t(length), advice))
            return True
        return False


def _unmap(start: int, length: int, held: list[object]) -> None:
    LIBC.munmap(ctypes.c_size_t(start), ctypes.c_size_t(length))
    held.clear()
