"""How long work tells whoever is watching how far it has come."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager

Advance = Callable[[float], None]


def ignore(amount: float) -> None:
    """An `Advance` for when nobody watches."""


class Progress:
    """Shows nothing. The command line overrides it to draw bars."""

    @contextmanager
    def stage(self, title: str, total: float | None = None) -> Iterator[Advance]:
        """One stage of work, of `total` units where that is known."""
        yield ignore

    def note(self, message: str) -> None:
        """A fact that the user should see now."""
