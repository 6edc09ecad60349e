"""Keeps the pages of mapped files, which count as resident, from piling up in this process."""

from __future__ import annotations

import ctypes
import mmap
import os
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from tensorsmith.graph.tensors import FileTensor

MOST_BYTES = 64 << 20
POLL_SECONDS = 0.005
SELF = Path("/proc/self")


@contextmanager
def sweeping(release: Callable[[], None]) -> Iterator[None]:
    """Calls `release` whenever mapped pages have grown by `MOST_BYTES`, also in the middle of a native call."""
    done = threading.Event()

    def watch() -> None:
        floor = _mapped_bytes()
        while not done.wait(POLL_SECONDS):
            if (now := _mapped_bytes()) > floor + MOST_BYTES:
                release()
                now = floor = _mapped_bytes()
            floor = min(floor, now)

    watcher = threading.Thread(target=watch, name="tensorsmith-sweeper", daemon=True)
    watcher.start()
    try:
        yield
    finally:
        done.set()
        watcher.join()
        release()


def evict(tables: Sequence[FileTensor]) -> None:
    """A file that was read or written in order is cached in large folios, and one row maps in a whole folio."""
    for table in tables if hasattr(os, "posix_fadvise") else ():
        with suppress(OSError), table.path.open("rb") as file:
            os.posix_fadvise(file.fileno(), table.offset, table.nbytes, os.POSIX_FADV_DONTNEED)
            # Pages that are not yet written out cannot be dropped.
            os.fdatasync(file.fileno())
            os.posix_fadvise(file.fileno(), table.offset, table.nbytes, os.POSIX_FADV_DONTNEED)


@contextmanager
def bounded(tables: Sequence[FileTensor]) -> Iterator[None]:
    """For `tables`, already evicted, as a session has mapped them. That session must outlive the body."""
    if not tables or not (spans := _spans(tables)):
        yield
        return
    madvise = ctypes.CDLL(None).madvise
    madvise.argtypes = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int

    def advise(advice: int) -> None:
        for span in spans:
            madvise(span.start, len(span), advice)

    advise(mmap.MADV_RANDOM)
    with sweeping(lambda: advise(mmap.MADV_DONTNEED)):
        yield


def _spans(tables: Sequence[FileTensor]) -> list[range]:
    """The addresses of the whole pages within `tables`."""
    by_path: dict[bytes, list[FileTensor]] = {}
    for table in tables:
        by_path.setdefault(os.fsencode(table.path.resolve()), []).append(table)
    spans = []
    for line in (SELF / "maps").read_bytes().splitlines() if SELF.exists() else ():
        addresses, _, offset, _, _, *path = line.split(maxsplit=5)
        for table in by_path.get(b"".join(path), ()):
            low, high = (int(each, 16) for each in addresses.split(b"-"))
            start = low - int(offset, 16) + table.offset
            end = start + table.nbytes
            spans.append(
                range(max(low, start + -start % mmap.PAGESIZE), min(high, end - end % mmap.PAGESIZE))
            )
    return [span for span in spans if span]


def _mapped_bytes() -> int:
    return int((SELF / "statm").read_bytes().split()[2]) * mmap.PAGESIZE if SELF.exists() else 0
