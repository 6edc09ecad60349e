"""Files that are held by a mapping alone, so that thousands take neither descriptors nor memory.

A snapshot has no name and is never written again. The system removes it when the last process that maps it lets
go or dies, so a fork and a crash need no care.
"""

from __future__ import annotations

import ctypes
import mmap
import os
import tempfile
import weakref
from contextlib import suppress
from pathlib import Path
from typing import IO

from tensorsmith.errors import RunError
from tensorsmith.signature import Array

FOLDER_VARIABLE = "TENSORSMITH_ADAPTER_DIR"
MOUNTS = Path("/proc/self/mountinfo")

# Python's own mmap keeps a descriptor open.
_libc = ctypes.CDLL(None, use_errno=True)
_libc.mmap.restype = ctypes.c_void_p
_libc.mmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_int64]
_libc.munmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t]
_libc.madvise.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int]


class Mapped:
    """The first `size` bytes of a file, for `np.asarray`."""

    def __init__(self, file: IO[bytes], size: int) -> None:
        address = _libc.mmap(None, size, mmap.PROT_READ, mmap.MAP_SHARED, file.fileno(), 0)
        if address == ctypes.c_void_p(-1).value:
            raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
        self._span = address, size
        self.__array_interface__ = {"version": 3, "shape": (size,), "typestr": "|u1", "data": (address, True)}
        # At exit another thread may still read it.
        weakref.finalize(self, _libc.munmap, *self._span).atexit = False

    def prefetch(self) -> None:
        """Has the system start to read what it does not have cached."""
        _libc.madvise(*self._span, mmap.MADV_WILLNEED)

    def release(self) -> None:
        """Leaves its pages to the system's cache, so that they no longer count as this process's."""
        _libc.madvise(*self._span, mmap.MADV_DONTNEED)


def snapshot(array: Array) -> Mapped:
    problems = []
    for folder in _folders():
        try:
            with tempfile.TemporaryFile(dir=folder) as file:
                file.write(array.data)
                file.flush()
                return Mapped(file, array.nbytes)
        except OSError as error:
            problems.append(f"{folder} ({error.strerror})")
    raise RunError(
        f"the adapter's private copy cannot be written to {' or '.join(problems)}. Unload some adapters, or set "
        f"{FOLDER_VARIABLE} to a folder on a disk with room"
    )


def _folders() -> list[str]:
    """Those on a disk if there are any, since a file in a tmpfs takes memory."""
    if chosen := os.environ.get(FOLDER_VARIABLE):
        return [chosen]
    in_memory = set()
    with suppress(OSError):
        for line in MOUNTS.read_bytes().splitlines():
            if line.partition(b" - ")[2].startswith((b"tmpfs ", b"ramfs ")):
                in_memory.add(os.makedev(*map(int, line.split()[2].split(b":"))))
    folders = list(dict.fromkeys([os.environ.get("TMPDIR") or "/tmp", "/var/tmp"]))
    writable = [each for each in folders if os.access(each, os.W_OK)]
    return [each for each in writable if Path(each).stat().st_dev not in in_memory] or writable or folders
