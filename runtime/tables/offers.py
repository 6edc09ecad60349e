"""How one user's processes find each other's files in memory, with nothing on disk and nobody listening.

A process that holds such a file binds a name in Linux's abstract socket namespace, which says where under /proc the
file is. Anyone can bind any name, so a name is only a hint: what counts is who owns the file that it leads to.
"""

from __future__ import annotations

import errno
import os
import re
import socket
import weakref
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

SOCKETS = Path("/proc/self/net/unix")


class Descriptor:
    """Closed when it is dropped."""

    def __init__(self, number: int) -> None:
        self.number = number
        weakref.finalize(self, os.close, number).atexit = False

    @property
    def path(self) -> str:
        return f"/proc/self/fd/{self.number}"

    def reopened(self) -> Descriptor:
        """Only for reading."""
        return Descriptor(os.open(self.path, os.O_RDONLY))


def claim(name: str) -> Descriptor | None:
    """The name is taken until the result is dropped or the process ends. None if another has it."""
    with socket.socket(socket.AF_UNIX) as mark:
        try:
            mark.bind(f"\0{name}")
        except OSError as error:
            if error.errno != errno.EADDRINUSE:
                raise
            return None
        return Descriptor(mark.detach())


def offer(name: str, file: Descriptor) -> Descriptor | None:
    return claim(f"{name}-{Path('/proc/self').readlink()}-{file.number}")


def offered(name: str) -> Iterator[Descriptor]:
    """The memfds of that name which this user has made, each once."""
    seen = set()
    for process, number in re.findall(rf" @{name}-([0-9]+)-([0-9]+)\n".encode(), SOCKETS.read_bytes()):
        with suppress(OSError):
            # O_PATH opens nothing, so a name that leads to a device or a pipe does no harm.
            found = Descriptor(os.open(b"/proc/%s/fd/%s" % (process, number), os.O_PATH))
            if str(Path(found.path).readlink()) != f"/memfd:{name} (deleted)":
                continue
            status = os.fstat(found.number)
            if status.st_uid == os.geteuid() and status.st_ino not in seen:
                seen.add(status.st_ino)
                yield found.reopened()
