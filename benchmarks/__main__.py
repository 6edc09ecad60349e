"""Runs the benchmarks one at a time, each in a process of its own, and keeps what each prints. See `make bench`."""

from __future__ import annotations

import argparse
import shlex
import subprocess
import sys
import time
from collections.abc import Mapping, Sequence
from pathlib import Path

from benchmarks.suite import STEPS, Step

DATA = {
    "sst2": "SST-2's development split, as text<TAB>label with no header",
    "wikitext": "WikiText-2's validation split, as plain text",
}


def choose(names: Sequence[str], results: Path) -> list[Step]:
    """Those named, or all, and the steps that they need and that have left no result yet."""
    known = {step.name: step for step in STEPS}
    if unknown := [name for name in names if name not in known]:
        raise SystemExit(f"There is no benchmark named {unknown[0]!r}. Choose from: {', '.join(known)}")
    wanted = set(names or known)
    for step in reversed(STEPS):
        if step.name in wanted:
            wanted.update(name for name in step.after if not (results / f"{name}.md").exists())
    return [step for step in STEPS if step.name in wanted]


def command_of(step: Step, paths: Mapping[str, Path | None]) -> list[str]:
    for key, what in DATA.items():
        if f"{{{key}}}" in step.command and not ((path := paths[key]) and path.is_file()):
            raise SystemExit(f"{step.name} needs {what}. Give its file: make bench {key.upper()}=FILE")
    module, *arguments = step.command.split()
    return [sys.executable, "-m", f"{__package__}.{module}", *(each.format_map(paths) for each in arguments)]


def run(command: Sequence[str], result: Path) -> bool:
    """Only a run that succeeds leaves a result."""
    result.unlink(missing_ok=True)
    print(f"\n## {result.stem}: {shlex.join(command[2:])}", flush=True)
    started = time.perf_counter()
    done = subprocess.run(command, stdout=subprocess.PIPE, text=True, check=False)
    print(f"{done.stdout}({time.perf_counter() - started:.0f} s)", flush=True)
    if not done.returncode:
        result.write_text(done.stdout)
    return not done.returncode


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("names", nargs="*", help=f"by default all: {', '.join(step.name for step in STEPS)}")
    parser.add_argument(
        "--out", type=Path, default=Path("build/benchmarks"), help="for artifacts and results"
    )
    for key, what in DATA.items():
        parser.add_argument(f"--{key}", type=Path, help=what)
    options = parser.parse_args()
    results = options.out / "results"
    commands = {step: command_of(step, vars(options)) for step in choose(options.names, results)}
    results.mkdir(parents=True, exist_ok=True)
    failed: list[str] = []
    for step, command in commands.items():
        if set(step.after) & set(failed) or not run(command, results / f"{step.name}.md"):
            failed.append(step.name)
    print(f"\nThe results are in {results}")
    if failed:
        raise SystemExit(f"These failed, or needed one that did: {', '.join(failed)}")


if __name__ == "__main__":
    main()
