"""Runs a command under a real memory cap, which counts its page cache too, and reports its peak memory.

python -m benchmarks.tables.capped 1GiB tensorsmith bench build/large-tables
"""

from __future__ import annotations

import argparse
import os
import signal
import subprocess
import sys
import time
import uuid
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from pydantic import ByteSize, TypeAdapter

CGROUPS = Path("/sys/fs/cgroup")
HOW = "Run as root, or inside `systemd-run --user --scope -p Delegate=yes`."

# A process inherits the peak of the one that started it, so a small one stands between.
LAUNCH = """
import os, sys
report, members, *command = sys.argv[1:]
if not (child := os.fork()):
    os.close(int(report))
    try:
        if members:
            with open(members, "w") as file:
                file.write(str(os.getpid()))
        os.execvp(command[0], command)
    except OSError as error:
        print(f"Cannot run {command[0]}: {error}", file=sys.stderr, flush=True)
        os._exit(127)
_, status, usage = os.wait4(child, 0)
os.write(int(report), f"{os.waitstatus_to_exitcode(status)} {usage.ru_maxrss * 1024}".encode())
"""


class NoCapError(Exception):
    """This process may not make a memory cgroup."""


@dataclass(frozen=True)
class Outcome:
    status: int
    """The exit status, or minus the signal that ended it."""
    stdout: str
    seconds: float
    peak_resident: int
    """Of the largest process, mapped pages included."""
    peak_charged: int | None
    """Of the cgroup, page cache included. None without a cap, or where the kernel keeps no peak."""
    out_of_memory: bool


def run_capped(
    command: Sequence[str | Path], cap: int | None, env: Mapping[str, str] | None = None
) -> Outcome:
    """Runs `command` in `cap` bytes without swap, or with no cap for None.

    Pages that are cached already stay charged to whoever read them: `evict` the files that must count.
    """
    with ExitStack() as stack:
        group = None if cap is None else stack.enter_context(_cgroup(cap))
        reader, writer = os.pipe()
        stack.callback(os.close, reader)
        stack.callback(os.close, writer)
        members = group / "cgroup.procs" if group else ""
        launch = [sys.executable, "-S", "-c", LAUNCH, str(writer), members, *command]
        started = time.perf_counter()
        stdout = subprocess.check_output(launch, env=env, pass_fds=[writer], text=True)
        seconds = time.perf_counter() - started
        status, resident = map(int, os.read(reader, 100).split())
        peak = _read(group, "memory.peak", "memory.max_usage_in_bytes")
        events = dict(
            line.split() for line in _read(group, "memory.events", "memory.oom_control").splitlines()
        )
        killed = int(events.get("oom_kill", 0)) > 0
        return Outcome(status, stdout, seconds, resident, int(peak) if peak else None, killed)


def why_no_cap() -> str | None:
    try:
        with _cgroup(2**30):
            return None
    except NoCapError as error:
        return str(error)


def evict(folder: Path) -> None:
    """Drops the files under `folder` from the page cache, but for pages that a process has mapped."""
    for path in folder.rglob("*"):
        if path.is_file():
            with path.open("rb") as file:
                os.fsync(file.fileno())
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def size(text: str) -> int:
    return int(TypeAdapter(ByteSize).validate_python(text))


@contextmanager
def _cgroup(cap: int) -> Iterator[Path]:
    with ExitStack() as stack:
        try:
            parent, unified = _own_cgroup()
            if unified and "memory" not in _read(parent, "cgroup.subtree_control").split():
                _delegate_memory(parent, stack)
            group = _child(parent, stack)
            stack.callback(_empty, group)
            (group / ("memory.max" if unified else "memory.limit_in_bytes")).write_text(str(cap))
            if (swap := group / ("memory.swap.max" if unified else "memory.swappiness")).exists():
                swap.write_text("0")
        except OSError as error:
            raise NoCapError(f"No memory cap can be set here: {error}. {HOW}") from None
        yield group


def _own_cgroup() -> tuple[Path, bool]:
    """The folder of this process's memory cgroup, and whether it is of version 2."""
    lines = [line.split(":", 2) for line in Path("/proc/self/cgroup").read_text().splitlines()]
    for _, controllers, path in lines:
        if "memory" in controllers.split(","):
            return CGROUPS / "memory" / path.lstrip("/"), False
    for _, controllers, path in lines:
        if not controllers:
            return CGROUPS / path.lstrip("/"), True
    raise FileNotFoundError("this process is in no memory cgroup")


def _delegate_memory(parent: Path, stack: ExitStack) -> None:
    """Version 2 limits the children only of a cgroup without processes, so this one steps into a child."""
    (_child(parent, stack) / "cgroup.procs").write_text(str(os.getpid()))
    stack.callback((parent / "cgroup.procs").write_text, str(os.getpid()))
    (parent / "cgroup.subtree_control").write_text("+memory")
    stack.callback((parent / "cgroup.subtree_control").write_text, "-memory")


def _child(parent: Path, stack: ExitStack) -> Path:
    group = parent / f"tensorsmith-{uuid.uuid4().hex[:8]}"
    group.mkdir()
    stack.callback(group.rmdir)
    return group


def _empty(group: Path) -> None:
    """Ends what the command left running, since a cgroup with members cannot be removed."""
    while members := _read(group, "cgroup.procs").split():
        for member in members:
            with suppress(ProcessLookupError):
                os.kill(int(member), signal.SIGKILL)
        time.sleep(0.05)


def _read(group: Path | None, *names: str) -> str:
    """The first of a cgroup's files that its version has."""
    return next(((group / name).read_text() for name in names if group and (group / name).exists()), "")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("cap", type=size)
    parser.add_argument("command", nargs=argparse.REMAINDER)
    options = parser.parse_args()
    if not options.command:
        parser.error("Give a command to run.")
    try:
        done = run_capped(options.command, options.cap)
    except NoCapError as error:
        parser.exit(2, f"{error}\n")
    print(done.stdout, end="")
    ending = "Killed for lack of memory" if done.out_of_memory else f"Exit status {done.status}"
    cached = f", {done.peak_charged / 2**20:.0f} MiB with the page cache" if done.peak_charged else ""
    peak = f"{done.peak_resident / 2**20:.0f} MiB resident{cached}"
    print(f"{ending} after {done.seconds:.1f} s. Peak: {peak}.", file=sys.stderr)
    return int(done.status != 0)


if __name__ == "__main__":
    sys.exit(main())
