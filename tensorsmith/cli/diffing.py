"""`diff`: compares two artifacts, and fails on a regression past the given limits."""

from __future__ import annotations

import math
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from tensorsmith.cli.options import AsJson, Verbose
from tensorsmith.cli.terminal import TerminalProgress, show_json, show_lines, show_table
from tensorsmith.errors import GateError, InputError
from tensorsmith.text_table import Table

if TYPE_CHECKING:
    from tensorsmith.compiler.comparing import Comparison

MOST_OF_A_KIND = 20


def diff(
    first: Annotated[Path, typer.Argument(metavar="A", help="The artifact to compare with.")],
    second: Annotated[Path, typer.Argument(metavar="B", help="The new artifact.")],
    target: Annotated[
        str | None, typer.Option("--target", "-t", help="[default: all that both have]")
    ] = None,
    run: Annotated[bool, typer.Option("--run", help="Run both here, and compare answers and times.")] = False,
    max_size_increase: Annotated[str | None, typer.Option(metavar="N%", help="Of a target's files.")] = None,
    max_latency_increase: Annotated[
        str | None, typer.Option(metavar="N%", help="Of the median. Runs both.")
    ] = None,
    max_difference: Annotated[float | None, typer.Option(help="Between their outputs. Runs both.")] = None,
    max_metric_drop: Annotated[
        float | None, typer.Option(help="Of AUC or accuracy, or perplexity's rise.")
    ] = None,
    max_kl_increase: Annotated[float | None, typer.Option(help="Of the KL from the source.")] = None,
    max_cosine_drop: Annotated[float | None, typer.Option(help="Of the cosine with the source.")] = None,
    max_agreement_drop: Annotated[
        float | None, typer.Option(help="Of top-1 agreement with the source.")
    ] = None,
    same_interface: Annotated[
        bool, typer.Option("--same-interface", help="Fail if inputs, outputs or adapters' names differ.")
    ] = False,
    as_json: AsJson = False,
    verbose: Verbose = False,
) -> None:
    """Compare two artifacts. Exits with 1 if B is worse than A past a given limit."""
    from tensorsmith.compiler.comparing import Demands, compare, figures

    given = {
        figures.SIZE: _share(figures.SIZE, max_size_increase),
        figures.LATENCY: _share(figures.LATENCY, max_latency_increase),
        figures.DIFFERENCE: max_difference,
        figures.METRIC: max_metric_drop,
        figures.KL: max_kl_increase,
        figures.COSINE: max_cosine_drop,
        figures.AGREEMENT: max_agreement_drop,
    }
    limits = {option: limit for option, limit in given.items() if limit is not None}
    for option, limit in limits.items():
        if not math.isfinite(limit):
            raise InputError(f"{option} must be a finite number")
    comparison = compare(first, second, Demands(limits, same_interface, run, target), TerminalProgress())
    if as_json:
        show_json(comparison.to_json())
    else:
        _show(comparison, f"A is {first}, B is {second}")
    if comparison.regressions:
        raise GateError("\n  - ".join([f"{second} is a regression from {first}:", *comparison.regressions]))


def _share(option: str, written: str | None) -> float | None:
    """The sign is needed, since 0.5 could mean half of the whole or half of a percent."""
    if written is None:
        return None
    try:
        if written.strip().endswith("%"):
            return float(written.strip()[:-1]) / 100
    except ValueError:
        pass
    raise InputError(f"{option} is a percentage with its sign, such as 5%; got {written!r}")


def _show(comparison: Comparison, title: str) -> None:

    results = {None: "", True: "passed", False: "failed"}
    rows = [[each.target, each.name, *each.cells(), results[each.passed]] for each in comparison.figures]
    show_table(Table(title, ["Target", "", "A", "B", "Change", "Limit", ""], rows))
    rows = []
    for kind in dict.fromkeys(each.kind for each in comparison.changes):
        found = [[kind, each.name, each.a, each.b] for each in comparison.changes if each.kind == kind]
        left = len(found) - MOST_OF_A_KIND
        rows += found[:MOST_OF_A_KIND] + [[kind, f"{left:,} more, which --json lists", "", ""]] * (left > 0)
    if rows:
        show_table(Table("Changes", ["", "", "A", "B"], rows))
    show_lines([*([] if rows else ["Their recipes, sources and precisions are the same"]), *comparison.notes])
