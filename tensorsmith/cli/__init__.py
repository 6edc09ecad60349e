"""The `tensorsmith` and `compile` commands. Each command imports what it needs when it runs."""

from __future__ import annotations

import io
import sys
import traceback
from typing import Annotated

import typer

from tensorsmith.cli import (
    artifacts,
    bench,
    building,
    diffing,
    generating,
    options,
    planning,
    recipes,
    running,
    serving,
    shipping,
    topology,
)
from tensorsmith.cli.terminal import plain
from tensorsmith.errors import TensorsmithError
from tensorsmith.version import VERSION


def main() -> None:
    app = _new_app()
    app.callback()(_root)
    for name, command in (
        ("init", recipes.init),
        ("compile", recipes.compile_recipe),
        ("schema", recipes.schema),
        ("inspect", artifacts.inspect),
        ("run", running.run),
        ("generate", generating.generate),
        ("validate", artifacts.validate),
        ("bench", bench.bench),
        ("topology", topology.topology),
        ("build", building.build),
        ("plan", planning.plan),
        ("diff", diffing.diff),
        ("serve", serving.serve),
        ("ship", shipping.ship),
    ):
        app.command(name, no_args_is_help=name not in ("schema", "topology"))(command)
    _execute(app, "tensorsmith")


def compile_main() -> None:
    app = _new_app()
    app.command(no_args_is_help=True)(recipes.compile_recipe)
    _execute(app, "compile")


def _show_version(wanted: bool) -> None:
    if wanted:
        print(f"tensorsmith {VERSION}")
        raise typer.Exit


def _root(
    version: Annotated[
        bool, typer.Option("--version", help="Show the version.", callback=_show_version, is_eager=True)
    ] = False,
    verbose: options.Verbose = False,
) -> None:
    """Compiles models into fast engines, and checks their answers against the source."""


def _new_app() -> typer.Typer:
    return typer.Typer(
        add_completion=False,
        no_args_is_help=True,
        pretty_exceptions_enable=False,
        rich_markup_mode=None,
        context_settings={"help_option_names": ["-h", "--help"]},
    )


def _execute(app: typer.Typer, name: str) -> None:
    """The one place where an error becomes text and an exit status."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        app(prog_name=name)
    except Exception as error:
        if verbose := bool({"--verbose", "-v"} & set(sys.argv[1:])):
            traceback.print_exc()
        if isinstance(error, TensorsmithError):
            print(f"error: {plain(str(error))}", file=sys.stderr)
            sys.exit(error.exit_status)
        if isinstance(error, MemoryError | OSError):
            cause = f"out of memory. {error}" if isinstance(error, MemoryError) else str(error)
            print(f"error: {plain(cause)}", file=sys.stderr)
            sys.exit(1)
        hint = "" if verbose else " Run again with --verbose for the traceback."
        print(f"internal error: {type(error).__name__}: {plain(str(error))}", file=sys.stderr)
        print(f"This is a fault in tensorsmith; please report it.{hint}", file=sys.stderr)
        sys.exit(1)
