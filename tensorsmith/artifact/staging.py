"""Builds an artifact beside its destination, and swaps it in with one system call."""

from __future__ import annotations

import ctypes
import errno
import fcntl
import json
import os
import shutil
import sys
import tempfile
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from tensorsmith.artifact import MANIFEST, REPORT, REPORT_MARK, SAMPLE, VALIDATION
from tensorsmith.artifact.writing import PARTIAL_SUFFIX, sync
from tensorsmith.errors import ArtifactError
from tensorsmith.paths import expand_home

AT_FDCWD = -100
RENAME_EXCHANGE = 2
"""The same value is RENAME_SWAP on macOS."""


@dataclass(frozen=True)
class Staging:
    destination: Path
    workspace: Path

    @property
    def artifact(self) -> Path:
        return self.workspace / "artifact"

    @property
    def scratch(self) -> Path:
        """For files that are needed only while compiling. It is on the destination's disk, not in memory."""
        return self.workspace / "scratch"

    def commit(self) -> None:
        for path in (*self.artifact.rglob("*"), self.artifact):
            sync(path)
        with exclusive(self.destination):
            check_destination(self.destination)
            if not self.destination.exists():
                self.artifact.rename(self.destination)
            elif not _exchange(self.artifact, self.destination):
                # Two steps where a file system cannot swap. `_clear` undoes the first if the second never came.
                self.destination.rename(self.workspace / "previous")
                self.artifact.rename(self.destination)
        sync(self.destination.parent)


@contextmanager
def stage(destination: Path) -> Iterator[Staging]:
    """A workspace that is removed afterwards or, if this process is killed, by the next compile."""
    # Unlike pathlib's, these functions do not raise on an unknown user or a loop of links.
    destination = Path(os.path.realpath(expand_home(destination)))
    prefix = f".{destination.name}.compiling-"
    try:
        check_destination(destination)
        destination.parent.mkdir(parents=True, exist_ok=True)
        # The lock keeps a new workspace from being taken for abandoned before it holds its own.
        with exclusive(destination):
            for other in destination.parent.iterdir():
                if other.name.startswith(prefix):
                    with suppress(OSError), _locked(other, wait=False):
                        _clear(other, destination)
            workspace = Path(tempfile.mkdtemp(prefix=prefix, dir=destination.parent))
            holder = _lock(workspace, wait=True)
    except OSError as error:
        if error.errno in (errno.ENOSPC, errno.EDQUOT):
            raise
        reason = "it is not a folder" if isinstance(error, FileExistsError) else error.strerror
        raise ArtifactError(f"cannot write in {destination.parent}: {reason}. Choose another --out") from None
    try:
        staging = Staging(destination, workspace)
        staging.artifact.mkdir()
        staging.scratch.mkdir()
        yield staging
    finally:
        _clear(workspace, destination)
        os.close(holder)


def exclusive(artifact: Path) -> AbstractContextManager[None]:
    """Held by whoever changes an artifact. The lock is its parent's, since the folder itself gets swapped."""
    return _locked(artifact.resolve().parent, wait=True)


def check_destination(destination: Path) -> None:
    """Refuses a place whose replacement would lose anything but an artifact."""
    if not destination.exists() and not destination.is_symlink():
        return
    if not destination.is_dir():
        raise ArtifactError(f"{destination} is a file, not an artifact. Choose another --out")
    if os.path.ismount(destination) or Path.cwd().is_relative_to(destination):
        raise ArtifactError(
            f"{destination} is a mount point or holds the current folder, so it cannot be replaced. "
            "Give --out a new folder inside it"
        )
    own = _recorded_files(destination) or _usual_files(destination)
    for path in sorted(destination.rglob("*")):
        name = path.relative_to(destination).as_posix()
        leftover = (
            bool(own) and path.name.startswith(".") and path.name.endswith((PARTIAL_SUFFIX, ".DS_Store"))
        )
        if not (name in own or leftover or (path.is_dir() and any(n.startswith(f"{name}/") for n in own))):
            raise ArtifactError(
                f"{destination} holds {name}, which is not part of an artifact, so it was left as it is. "
                "Move that away, or choose another --out"
            )


def _recorded_files(folder: Path) -> set[str]:
    """Read leniently, since a damaged artifact is the very thing that one wants to compile over."""
    try:
        content = json.loads((folder / MANIFEST).read_bytes())
        ours = "format_version" in content and "tensorsmith" in content["versions"]
        return {MANIFEST, *content["files"], *content.get("incoming", ())} if ours else set()
    except (OSError, ValueError, KeyError, TypeError):
        return set()


def _usual_files(folder: Path) -> set[str]:
    """For an artifact that has lost its manifest, and is known by its report."""
    try:
        if REPORT_MARK not in (folder / REPORT).read_text(errors="replace"):
            return set()
    except OSError:
        return set()
    engines = {f"{target}/model.onnx{suffix}" for target in ("cpu", "onnx") for suffix in ("", ".data")}
    return {MANIFEST, VALIDATION, REPORT, SAMPLE, *engines}


def _clear(workspace: Path, destination: Path) -> None:
    if (workspace / "previous").exists() and not destination.exists():
        (workspace / "previous").rename(destination)
    shutil.rmtree(workspace, ignore_errors=True)


def _lock(folder: Path, *, wait: bool) -> int:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB))
    except OSError:
        # Where a file system has no locks, work goes on without them and nothing counts as abandoned.
        if not wait:
            os.close(descriptor)
            raise
    return descriptor


@contextmanager
def _locked(folder: Path, *, wait: bool) -> Iterator[None]:
    descriptor = _lock(folder, wait=wait)
    try:
        yield
    finally:
        os.close(descriptor)


def _exchange(first: Path, second: Path) -> bool:
    libc = ctypes.CDLL(None)
    if sys.platform == "darwin":
        return bool(libc.renamex_np(bytes(first), bytes(second), RENAME_EXCHANGE) == 0)
    swap = getattr(libc, "renameat2", None)
    return swap is not None and swap(AT_FDCWD, bytes(first), AT_FDCWD, bytes(second), RENAME_EXCHANGE) == 0
