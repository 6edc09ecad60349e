"""Notices that a file has changed, and acts on it until that succeeds."""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable, Callable
from pathlib import Path

PERIOD = 0.5
LONGEST_REST = 300.0

Stamp = tuple[int, int, int, int] | None


def stamp(path: Path) -> Stamp:
    try:
        status = path.stat()
    except OSError:
        return None
    return status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns


async def watch(path: Callable[[], Path | None], changed: Callable[[], Awaitable[bool]]) -> None:
    """`changed` runs once at the start too, and says if it succeeded.

    A failure is tried again, ever more slowly, since the files beside this one may still be arriving.
    """
    loop = asyncio.get_running_loop()
    seen: Stamp = None
    rest, due = PERIOD, None
    while True:
        await asyncio.sleep(PERIOD)
        found = stamp(file) if (file := path()) else None
        if found != seen:
            seen, rest, due = found, PERIOD, 0.0
        if found and due is not None and loop.time() >= due:
            rest = min(2 * rest, LONGEST_REST)
            due = None if await changed() else loop.time() + rest
