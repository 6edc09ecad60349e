"""Opens a graph's table files for the native kernel, and reads their counters."""

from __future__ import annotations

import ctypes
import io
import mmap
import os
import weakref
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from tensorsmith.artifact import TABLE_SHARD_ROWS, TABLE_STAGING_BYTES
from tensorsmith.artifact.manifest import REPAIR, TableFileRecord
from tensorsmith.errors import ArtifactError, RunError
from tensorsmith.runtime import kernels
from tensorsmith.runtime.tables.sharing import Region, shared_memory
from tensorsmith.runtime.tables.totals import add_tables

PAGE = 4096
READ_BYTES, CHECK_BYTES = 1024 * PAGE, 16 * PAGE
COUNTERS = ("pinned_hits", "cache_hits", "misses", "evictions", "rejections", "reads", "bytes_read")
"""In the order of `Counter` in kernels/tables/store.h."""


class Source(ctypes.Structure):
    _fields_ = (
        ("path", ctypes.c_char_p),
        ("descriptor", ctypes.c_int64),
        ("image", ctypes.c_void_p),
        ("image_bytes", ctypes.c_int64),
        ("shards", ctypes.c_int64),
    )


class OpenTables:
    """It must live for as long as a session that took its tables is run."""

    def __init__(self, folder: Path, records: Sequence[TableFileRecord], *, mapped: bool = False) -> None:
        """`mapped` images stay in their files, unchecked."""
        self._records, self._native = records, _bind(ctypes.CDLL(str(kernels.library_path())))
        self._images: list[Region] = []
        sources = (Source * len(records))()
        with ExitStack() as stack:
            for number, record in enumerate(records):
                path = folder / record.file
                with _reading(path):
                    file = stack.enter_context(path.open("rb", buffering=0))
                    image = _map(file, record) if mapped else _Image(self._native, file, path, record).load()
                    self._images.append(image)
                shards = record.cached_rows // TABLE_SHARD_ROWS
                sources[number] = Source(
                    bytes(path), file.fileno(), image.address, record.image_bytes, shards
                )
            staging = TABLE_STAGING_BYTES + sum(record.staging_bytes for record in records)
            problem = ctypes.create_string_buffer(2 * PAGE)
            self._shelf = self._native.tensorsmith_open_tables(
                sources, len(records), staging, problem, len(problem)
            )
        if not self._shelf:
            reason = problem.value.decode(errors="replace")
            raise file_error(reason) or RunError(
                f"the tables in {folder} cannot be opened ({reason}). They need "
                f"{sum(each.resident_bytes for each in records):,} bytes of memory, and an open file each"
            )
        weakref.finalize(self, self._native.tensorsmith_close_tables, self._shelf).atexit = False

    @contextmanager
    def offered(self) -> Iterator[None]:
        """A session that this thread opens meanwhile takes these tables."""
        self._native.tensorsmith_offer_tables(self._shelf)
        try:
            yield
        finally:
            self._native.tensorsmith_offer_tables(None)

    def stats(self) -> dict[str, dict[str, Any]]:
        """By table. Slices of one table add up."""
        each = (
            {"tables": {record.name: self._figures(number)}} for number, record in enumerate(self._records)
        )
        tables: dict[str, dict[str, Any]] = add_tables(each)["tables"]
        return tables

    def _figures(self, number: int) -> dict[str, Any]:
        record = self._records[number]
        counts = {
            name: self._native.tensorsmith_table_count(self._shelf, number, index)
            for index, name in enumerate(COUNTERS)
        }
        return {
            "hits": counts["pinned_hits"] + counts["cache_hits"],
            **counts,
            "pinned_rows": record.pinned_rows,
            "cached_rows": record.cached_rows,
            **self._images[number].figures(),
            "resident_bytes": record.resident_bytes,
        }


def file_error(message: str) -> ArtifactError | None:
    """The error for a message from the kernels, if it is about a table file."""
    _, prefix, problem = message.partition(kernels.ARTIFACT_ERROR_PREFIX)
    return ArtifactError(f"{problem.strip()}. {REPAIR}") if prefix else None


def _map(file: io.FileIO, record: TableFileRecord) -> Region:
    pages = np.frombuffer(mmap.mmap(file.fileno(), record.image_bytes, prot=mmap.PROT_READ), np.uint8)
    return Region(pages.data, pages.ctypes.data, huge_pages=False)


class _Image:
    """The start of a table file: its header, map, keys and pinned rows."""

    def __init__(self, native: ctypes.CDLL, file: io.FileIO, path: Path, record: TableFileRecord) -> None:
        self._native, self._file, self._path, self._record = native, file, path, record
        self._checked = False

    def load(self) -> Region:
        record = self._record
        if (size := os.fstat(self._file.fileno()).st_size) != record.bytes:
            raise ArtifactError(
                f"{self._path} is cut short or altered: it has {size:,} bytes, and {record.bytes:,} were "
                f"written. {REPAIR}"
            )
        region = shared_memory(record.image_checksum, record.image_bytes, self._fill, self._is_intact)
        if not self._checked:
            # Whether a damaged file loads must not depend on what other processes hold.
            buffer = memoryview(bytearray(CHECK_BYTES))
            self._read(
                buffer[: record.image_bytes - start] for start in range(0, record.image_bytes, CHECK_BYTES)
            )
        return region

    def _fill(self, memory: memoryview) -> None:
        self._read(memory[start : start + READ_BYTES] for start in range(0, len(memory), READ_BYTES))

    def _read(self, parts: Iterator[memoryview]) -> None:
        self._file.seek(0)
        total = 0
        for part in parts:
            start, left = self._file.tell(), part
            while left:
                if not (count := self._file.readinto(left)):
                    raise ArtifactError(f"{self._path} was cut short while it was being loaded. {REPAIR}")
                left = left[count:]
            total += self._digest(part, start)
        if not self._matches(total):
            raise ArtifactError(
                f"{self._path} was altered: its map and pinned rows do not match their checksum. {REPAIR}"
            )
        self._checked = True

    def _is_intact(self, memory: memoryview) -> bool:
        return self._matches(self._digest(memory, 0))

    def _digest(self, memory: memoryview, offset: int) -> int:
        address = np.frombuffer(memory, np.uint8).ctypes.data
        return int(self._native.tensorsmith_digest(address, len(memory), offset // PAGE))

    def _matches(self, total: int) -> bool:
        return total % (1 << 64) == int(self._record.image_checksum, 16)


@contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        problem = (
            "is missing" if isinstance(error, FileNotFoundError) else f"cannot be read ({error.strerror})"
        )
        raise ArtifactError(f"{path} {problem}. {REPAIR}") from None


def _bind(native: ctypes.CDLL) -> ctypes.CDLL:
    pointer, size, integer = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int64
    signatures: list[tuple[Any, Any, list[Any]]] = [
        (native.tensorsmith_digest, ctypes.c_uint64, [pointer, integer, integer]),
        (native.tensorsmith_open_tables, pointer, [pointer, size, integer, pointer, size]),
        (native.tensorsmith_offer_tables, None, [pointer]),
        (native.tensorsmith_close_tables, None, [pointer]),
        (native.tensorsmith_table_count, integer, [pointer, size, ctypes.c_int]),
    ]
    for function, result, arguments in signatures:
        function.restype, function.argtypes = result, arguments
    return native
