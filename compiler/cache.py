"""Keeps the results of slow stages on disk, under a hash of everything that decides them.

An entry is the folder `STAGE/KEY`. It is written under another name and renamed when it is whole. A process
holds a lock on each folder that it writes or was given, which the system drops when the process ends, however
it ends. So a folder that can be locked is one that nobody needs.
"""

from __future__ import annotations

import errno
import fcntl
import functools
import json
import os
import re
import shutil
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from tensorsmith.errors import RunError, TensorsmithError
from tensorsmith.hashing import hash_file
from tensorsmith.paths import expand_home

FOLDER_VARIABLE = "TENSORSMITH_CACHE"
LIMIT_VARIABLE = "TENSORSMITH_CACHE_GIB"
DEFAULT_LIMIT_GIB = 20
SEAL = ".tensorsmith-hashes.json"
"""Holds the hash of each of an entry's files. Its time of change is the entry's last use."""
PARTIAL = ".tensorsmith-partial-"
WRITE_FAILURES = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EROFS)


def cache_folder() -> Path:
    if chosen := os.environ.get(FOLDER_VARIABLE):
        return expand_home(chosen).absolute()
    return expand_home(os.environ.get("XDG_CACHE_HOME") or "~/.cache").absolute() / "tensorsmith"


def cached(stage: str, key: str, make: Callable[[Path], None]) -> tuple[Path, bool]:
    """The entry's folder, and whether it was there already. Otherwise `make` fills an empty folder.

    The folder is not evicted while this process lives, since lazy weights go on reading from it.
    """
    root, limit = cache_folder(), _limit()
    entry = root / stage / key
    with _writing(root):
        entry.parent.mkdir(parents=True, exist_ok=True)
        with _exclusive(root):
            if found := entry.is_dir():
                _keep(entry, entry.stat().st_ino)
        if found and _intact(entry):
            with suppress(OSError):
                os.utime(entry / SEAL)
            return entry, True
        with _exclusive(root):
            _tidy(root, limit)
            partial = Path(tempfile.mkdtemp(prefix=PARTIAL, dir=entry.parent))
            held = _hold(partial)
    try:
        with _writing(root, only=WRITE_FAILURES):
            make(partial)
        with _writing(root):
            (partial / SEAL).write_text(json.dumps(_hashes(partial)))
            with _exclusive(root):
                # Another compile may have finished the same work first, and be reading it.
                if not _intact(entry):
                    shutil.rmtree(entry, ignore_errors=True)
                    partial.rename(entry)
                _keep(entry, entry.stat().st_ino)
                _tidy(root, limit)
    finally:
        shutil.rmtree(partial, ignore_errors=True)
        os.close(held)
    return entry, False


def _limit() -> float:
    written = os.environ.get(LIMIT_VARIABLE) or str(DEFAULT_LIMIT_GIB)
    if not re.fullmatch(r"\d+\.?\d*|\.\d+", written.strip()):
        raise TensorsmithError(f"{LIMIT_VARIABLE} is {written!r}. Set it to a number of GiB, such as 20")
    return float(written) * 2**30


@contextmanager
def _writing(root: Path, only: tuple[int, ...] | None = None) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if only is not None and error.errno not in only:
            raise
        raise RunError(
            f"cannot write to the cache in {root}: {error.strerror or error}. "
            f"Set {FOLDER_VARIABLE} to a folder that you can write to and that has room"
        ) from error


@contextmanager
def _exclusive(root: Path) -> Iterator[None]:
    """Held while entries are added, removed or taken into use, and never while one is computed."""
    descriptor = os.open(root, os.O_RDONLY)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield
    finally:
        os.close(descriptor)


def _hold(folder: Path) -> int:
    descriptor = os.open(folder, os.O_RDONLY)
    fcntl.flock(descriptor, fcntl.LOCK_SH)
    return descriptor


@functools.cache
def _keep(entry: Path, inode: int) -> int:
    """Holds a folder until the process ends, with one descriptor however often it is asked for."""
    return _hold(entry)


def _in_use(folder: Path) -> bool:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return True
    finally:
        os.close(descriptor)
    return False


def _files(folder: Path) -> list[Path]:
    return [path for path in folder.rglob("*") if path.is_file() and path.name != SEAL]


def _hashes(folder: Path) -> dict[str, str]:
    return {path.relative_to(folder).as_posix(): hash_file(path) for path in _files(folder)}


def _intact(entry: Path) -> bool:
    try:
        return bool(json.loads((entry / SEAL).read_bytes()) == _hashes(entry))
    except (OSError, ValueError):
        return False


def _tidy(root: Path, limit: float) -> None:
    """Removes what killed writers left, then the entries unused for longest. Other files are not ours."""
    for partial in root.glob(f"*/{PARTIAL}*"):
        with suppress(OSError):
            if not _in_use(partial):
                shutil.rmtree(partial)
    entries = []
    for seal in root.glob(f"*/*/{SEAL}"):
        with suppress(OSError):
            size = sum(path.stat().st_size for path in _files(seal.parent))
            entries.append((seal.stat().st_mtime_ns, size, seal.parent))
    total = sum(size for _, size, _ in entries)
    for _, size, entry in sorted(entries):
        with suppress(OSError):
            if total > limit and not _in_use(entry):
                shutil.rmtree(entry)
                total -= size
