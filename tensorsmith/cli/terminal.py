"""Draws results on stdout and progress on stderr. A user's text is never read as markup or as escapes."""

from __future__ import annotations

import json
import re
import sys
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

from tensorsmith.progress import Advance, Progress, ignore
from tensorsmith.text_table import Table

PIPE_WIDTH = 200


def plain(text: str) -> str:
    return re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]", lambda found: repr(found[0])[1:-1], text)


def show_json(content: object) -> None:
    print(json.dumps(content, indent=2))


def show_lines(lines: Iterable[str]) -> None:
    for line in lines:
        print(plain(line))


def show_table(table: Table) -> None:
    from rich import box
    from rich.console import Console
    from rich.table import Table as Grid
    from rich.text import Text

    grid = Grid(
        title=Text(plain(table.title), "bold"), title_justify="left", box=box.SIMPLE_HEAD, pad_edge=False
    )
    for title in table.header:
        grid.add_column(Text(plain(title)), overflow="fold")
    for row in table.rows:
        grid.add_row(*(Text(plain(cell), {"passed": "green", "failed": "red"}.get(cell, "")) for cell in row))
    Console(width=None if sys.stdout.isatty() else PIPE_WIDTH).print(grid)


class TerminalProgress(Progress):
    """A bar while a stage runs, on a terminal. Everywhere, a line when it ends."""

    def __init__(self) -> None:
        self._drawing = False

    @contextmanager
    def stage(self, title: str, total: float | None = None) -> Iterator[Advance]:
        started = time.perf_counter()
        with self._bar(title, total) as advance:
            yield advance
        self.note(f"{title} ({time.perf_counter() - started:.1f} s)")

    def note(self, message: str) -> None:
        print(plain(message), file=sys.stderr, flush=True)

    @contextmanager
    def _bar(self, title: str, total: float | None) -> Iterator[Advance]:
        if self._drawing or not sys.stderr.isatty():
            yield ignore
            return
        from rich import progress
        from rich.console import Console

        columns = (
            progress.TextColumn("{task.description}", markup=False),
            progress.BarColumn(),
            progress.TaskProgressColumn(),
            progress.TimeElapsedColumn(),
        )
        console = Console(file=sys.stderr)
        self._drawing = True
        try:
            # Seldom redrawn, so that it takes no time from a stage that is being timed.
            with progress.Progress(*columns, console=console, transient=True, refresh_per_second=2) as bars:
                task = bars.add_task(plain(title), total=total)
                yield lambda amount: bars.advance(task, amount)
        finally:
            self._drawing = False
