"""`--adapter`, which several commands take."""

from __future__ import annotations

import itertools
import warnings
from typing import TYPE_CHECKING, Annotated

import typer

from tensorsmith.cli.terminal import TerminalProgress
from tensorsmith.errors import InputError

if TYPE_CHECKING:
    from tensorsmith.runtime.engine import Engine

Adapters = Annotated[
    list[str] | None,
    typer.Option(
        "--adapter",
        "-a",
        metavar="NAME[=FOLDER]",
        help='An adapter, loaded from FOLDER if that is given. "" is the base model. Several take rows in turn.',
    ),
]


def choose_adapters(
    engine: Engine, options: list[str] | None, count: int, unit: str
) -> list[str | None] | None:
    """Loads the folders, and gives a name for each of `count` rows or prompts."""
    if not options:
        return None
    if len(options) > max(count, 1):
        raise InputError(
            f"--adapter was given {len(options)} times, for {count} {unit}{'s' * (count != 1)}. Give fewer"
        )
    names: list[str | None] = []
    folders: dict[str, str] = {}
    for option in options:
        name, equals, folder = (option, "", "") if option in engine.list_adapters() else option.partition("=")
        if equals and (not folder or folders.setdefault(name, folder) != folder):
            raise InputError(f"--adapter {option} is not NAME=FOLDER, with one folder for each name")
        names.append(name or None)
    with warnings.catch_warnings(record=True) as doubts:
        warnings.simplefilter("always")
        for name, folder in folders.items():
            engine.load_adapter(name, folder)
    for doubt in doubts:
        TerminalProgress().note(f"warning: {doubt.message}")
    return list(itertools.islice(itertools.cycle(names), count))
