"""Read-only memory of which all of a user's processes on a host hold one copy.

It is a sealed memfd: nobody can change it or cut it short, it needs no /dev/shm, and it goes with its last holder.
"""

from __future__ import annotations

import fcntl
import hashlib
import os
import resource
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any

from tensorsmith.errors import RunError
from tensorsmith.runtime.numa.policy import get_policy
from tensorsmith.runtime.tables.offers import Descriptor, claim, offer, offered
from tensorsmith.runtime.tables.pages import HUGE_PAGE, Pages, has_huge_pages

Fill = Callable[[memoryview], None]
Check = Callable[[memoryview], bool]

NAME = "tensorsmith-table"
SMALLEST_BYTES = 64 << 10
"""Less is not worth the two descriptors that sharing keeps open."""
POLL_SECONDS = 0.01
GRACE_SECONDS = 0.5
"""How long to wait for a turn whose holder shows no file of this user's."""
PATIENCE_SECONDS, SLOWEST_BYTES_A_SECOND = 10, 20 << 20
"""Together, how long to wait for a process that is filling, and may have been stopped."""


@dataclass(frozen=True, eq=False)
class Region:
    """The memory lives for as long as this, or any view or array of it."""

    view: memoryview
    address: int
    """A multiple of the size of a huge page."""
    huge_pages: bool
    why_private: str | None = None

    @property
    def shared(self) -> bool:
        return self.why_private is None

    def figures(self) -> dict[str, Any]:
        size = len(self.view)
        return {
            "resident_bytes": size,
            "shared_bytes": size * self.shared,
            "huge_page_bytes": size * self.huge_pages,
            "why_private": self.why_private,
        }


class _UnshareableError(Exception):
    """Its message is the reason."""


def shared_memory(key: str, size: int, fill: Fill, check: Check, *, huge_first: bool = False) -> Region:
    """Attaches to the copy of that `key` and size which passes `check`, or else makes one with `fill`.

    `fill` is given zeros, and must not write after it returns. Threads whose memory is bound to different NUMA nodes
    get different copies. With `huge_first`, private huge pages are taken sooner than shared small ones.
    """
    with _allocating(size):
        pages = Pages(size)
    try:
        return _share(_name(key, size), pages, fill, check, huge_first)
    except _UnshareableError as error:
        reason = str(error)
    with _allocating(size):
        huge = pages.map_private()
    fill(pages.view)
    pages.protect()
    return Region(pages.view.toreadonly(), pages.address, huge, reason)


def _name(key: str, size: int) -> str:
    place: object = None
    with suppress(OSError):
        if (policy := get_policy()).nodes:
            place = policy
    digest = hashlib.sha256(ascii((key, size, os.geteuid(), place)).encode()).hexdigest()
    return f"{NAME}-{digest[:32]}"


def _share(name: str, pages: Pages, fill: Fill, check: Check, huge_first: bool) -> Region:
    if pages.size < SMALLEST_BYTES:
        raise _UnshareableError(f"it is smaller than {SMALLEST_BYTES >> 10} KiB")
    if sys.platform != "linux" or not hasattr(os, "memfd_create"):
        raise _UnshareableError("sharing needs Linux's memfd_create")
    must_be_huge = huge_first and pages.size >= HUGE_PAGE and has_huge_pages()
    turn: Descriptor | None = None
    refused: set[int] = set()
    last_seen = time.monotonic()
    deadline = last_seen + PATIENCE_SECONDS + pages.size / SLOWEST_BYTES_A_SECOND
    while True:
        # The turn is taken first, so that nobody finishes a copy between the look and the making.
        with _system("find other processes' copies"):
            turn = claim(name)
            files = [(file, _is_sealed(file), os.fstat(file.number)) for file in offered(name)]
        for file, sealed, status in files:
            if not sealed:
                last_seen = time.monotonic()
            elif status.st_size == pages.size and status.st_ino not in refused:
                with _system("map shared memory"):
                    pages.map_to_read(file.number)
                if check(pages.view.toreadonly()):
                    return _hold(name, pages, file, must_be_huge)
                refused.add(status.st_ino)
        if turn or time.monotonic() > min(last_seen + GRACE_SECONDS, deadline):
            try:
                return _make(name, pages, fill, must_be_huge)
            finally:
                # A traceback that is kept would keep the turn.
                del turn
        time.sleep(POLL_SECONDS)


def _make(name: str, pages: Pages, fill: Fill, must_be_huge: bool) -> Region:
    with _system("make shared memory"):
        file = Descriptor(os.memfd_create(name, os.MFD_CLOEXEC | os.MFD_ALLOW_SEALING))
        _leave_descriptors(file)
        os.fchmod(file.number, 0o400)
        filling = offer(name, file)
    try:
        with _system("make shared memory"):
            _insist(pages.map_to_fill(file.number), must_be_huge)
        fill(pages.view)
        with _system("seal shared memory"):
            readable = file.reopened()
            pages.map_to_read(readable.number)
            fcntl.fcntl(file.number, fcntl.F_ADD_SEALS, _seals())
        return _hold(name, pages, readable, must_be_huge=False)
    finally:
        del filling


def _hold(name: str, pages: Pages, file: Descriptor, must_be_huge: bool) -> Region:
    """Every holder offers the file, so it can be found after its maker has gone."""
    _insist(huge := pages.collapse(), must_be_huge)
    _leave_descriptors(file)
    with _system("offer shared memory"):
        pages.held += [file, offer(name, file)]
    return Region(pages.view.toreadonly(), pages.address, huge)


def _insist(huge: bool, must_be_huge: bool) -> None:
    if must_be_huge and not huge:
        raise _UnshareableError("the kernel gave no huge pages to shared memory, which needs Linux 6.1")


def _leave_descriptors(file: Descriptor) -> None:
    limit = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
    if 0 <= limit < 2 * file.number:
        raise _UnshareableError(f"half of the {limit} files that `ulimit -n` allows are open")


def _seals() -> int:
    return fcntl.F_SEAL_WRITE | fcntl.F_SEAL_SHRINK | fcntl.F_SEAL_GROW


def _is_sealed(file: Descriptor) -> bool:
    return fcntl.fcntl(file.number, fcntl.F_GET_SEALS) & _seals() == _seals()


@contextmanager
def _system(what: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise _UnshareableError(f"the system refused to {what} ({error.strerror})") from None


@contextmanager
def _allocating(size: int) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise RunError(
            f"there is no memory for {size:,} bytes of a table ({error.strerror}). "
            "Compile with a smaller `place_tables.memory`"
        ) from None
