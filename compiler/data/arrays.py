"""Reads an .npz without trusting it: no pickles, and every declared size is checked before unpacking."""

from __future__ import annotations

import contextlib
import math
import tokenize
import zipfile
import zlib
from collections.abc import Container, Iterator
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

import numpy as np

from tensorsmith.compiler.data.memory import available_memory
from tensorsmith.errors import DataError
from tensorsmith.signature import Array
from tensorsmith.units import format_bytes

MAX_BYTES = 16 << 30
MAX_ARRAYS = 10_000
# Real data compresses by less than MAX_RATIO. Small files are exempt, since arrays of zeros do not.
MAX_RATIO = 200
RATIO_EXEMPT_BYTES = 1 << 30

_SAVE = "Save it with numpy.savez(FILE, NAME=array), an array for each input"
_DAMAGE = (zipfile.BadZipFile, zlib.error, EOFError, ValueError, TypeError, SyntaxError, tokenize.TokenError)


@dataclass(frozen=True)
class Header:
    """What an archive declares of one array."""

    member: zipfile.ZipInfo
    shape: tuple[int, ...]
    nbytes: int


def read_arrays(path: Path, only: Container[str] | None = None) -> dict[str, Array]:
    """Every array of the .npz at `path`, or those that `only` names."""
    with _open(path) as archive:
        arrays = {}
        for name, header in _headers(path, archive).items():
            if only is None or name in only:
                with archive.open(header.member) as member:
                    arrays[name] = np.lib.format.read_array(member, allow_pickle=False)
        return arrays


def read_headers(path: Path) -> dict[str, Header]:
    with _open(path) as archive:
        return _headers(path, archive)


def is_hidden(name: str) -> bool:
    """Whether a file or folder is one that an operating system or an editor leaves behind."""
    return name.startswith((".", "~$")) or name.lower() in ("__macosx", "thumbs.db", "desktop.ini")


@contextlib.contextmanager
def _open(path: Path) -> Iterator[zipfile.ZipFile]:
    try:
        if not path.is_file():
            found = "is not a file" if path.exists() else "does not exist"
            raise DataError(f"{path} {found}. Name an .npz file")
        with path.open("rb") as file:
            start = file.read(6)
            if not start.startswith(b"PK"):
                known = {b"": "is empty", b"\x93NUMPY": "is a single unnamed array (.npy), not an .npz"}
                raise DataError(f"{path} {known.get(start, 'is not an .npz (zip) file')}. {_SAVE}")
            with zipfile.ZipFile(file) as archive:
                yield archive
    except (*_DAMAGE, NotImplementedError, OverflowError, RecursionError) as error:
        reason = str(error).partition("\n")[0][:200] or "it ends early"
        raise DataError(f"{path} is damaged or cut short ({reason}). Copy or save it again") from None
    except OSError as error:
        raise DataError(f"{path} cannot be read: {error.strerror}. Check the file") from None
    except MemoryError:
        raise DataError(f"{path} does not fit in memory. Split it into a folder of smaller files") from None


def _headers(path: Path, archive: zipfile.ZipFile) -> dict[str, Header]:
    members = [
        member
        for member in archive.infolist()
        if not member.is_dir() and not PurePosixPath(member.filename).is_relative_to("__MACOSX")
        if member.filename.endswith(".npy") or not is_hidden(PurePosixPath(member.filename).name)
    ]
    if len(members) > MAX_ARRAYS:
        raise DataError(f"{path} holds {len(members):,} arrays, over the limit of {MAX_ARRAYS:,}. {_SAVE}")
    _check_size(path, sum(member.file_size for member in members))
    headers: dict[str, Header] = {}
    for member in members:
        name = member.filename.removesuffix(".npy")
        if name in headers:
            raise DataError(f"{path} holds two arrays named {name!r}. {_SAVE}")
        headers[name] = _header(path, archive, member, name)
    return headers


def _header(path: Path, archive: zipfile.ZipFile, member: zipfile.ZipInfo, name: str) -> Header:
    if name == member.filename:
        raise DataError(f"{path} holds {name!r}, which is not a NumPy array. {_SAVE}")
    # zipfile bounds what one read unpacks for these two methods only.
    if member.flag_bits & 1 or member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
        raise DataError(f"{path} is encrypted, or compressed otherwise than NumPy does it. {_SAVE}")
    with archive.open(member) as stream:
        first = np.lib.format.read_magic(stream) == (1, 0)
        read = np.lib.format.read_array_header_1_0 if first else np.lib.format.read_array_header_2_0
        shape, _, dtype = read(stream)
        stored = member.file_size - stream.tell()
    if dtype.hasobject:
        raise DataError(
            f"{path}: array {name!r} holds pickled Python objects, which are never loaded. "
            "Save numbers, with rows padded to one length or as flat ids with offsets"
        )
    nbytes = math.prod(shape) * max(dtype.itemsize, 1)
    if nbytes > stored or min(shape, default=0) < 0:
        limit = f", over the limit of {format_bytes(MAX_BYTES)}," if nbytes > MAX_BYTES else ""
        raise DataError(
            f"{path} is damaged or cut short: array {name!r} declares the shape {list(shape)} "
            f"({format_bytes(nbytes)}){limit} but holds {format_bytes(stored)}. Copy or save it again"
        )
    return Header(member, shape, nbytes)


def _check_size(path: Path, unpacked: int) -> None:
    free = available_memory()
    if unpacked > MAX_BYTES:
        limit = f"{format_bytes(MAX_BYTES)} for one file"
    elif unpacked > max(RATIO_EXEMPT_BYTES, MAX_RATIO * path.stat().st_size):
        limit = f"{MAX_RATIO} times its own size"
    elif free is not None and unpacked > free // 2:
        # Converting and sampling make a copy.
        limit = f"half the free memory ({format_bytes(free)})"
    else:
        return
    raise DataError(
        f"{path} unpacks to {format_bytes(unpacked)}, over the limit of {limit}. "
        "Keep fewer rows, or split it into a folder of smaller files"
    )
