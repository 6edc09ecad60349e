"""The commands that start from a model or a recipe."""

from __future__ import annotations

import json
import shlex
import sys
from contextlib import redirect_stdout
from pathlib import Path
from typing import Annotated

import typer

from tensorsmith.cli.options import AsJson, Verbose
from tensorsmith.cli.terminal import TerminalProgress, show_json, show_lines, show_table
from tensorsmith.errors import GateError, RecipeError


def init(
    model: Annotated[
        str, typer.Argument(help="A hub id, a Hugging Face folder, an .onnx file or FILE.py:FUNCTION.")
    ],
    out: Annotated[
        str, typer.Option("--out", "-o", help="The recipe to write, its folder, or - for stdout.")
    ] = "recipe.yaml",
    force: Annotated[bool, typer.Option("--force", help="Replace a file that is there.")] = False,
    as_json: AsJson = False,
    verbose: Verbose = False,
) -> None:
    """Write a commented recipe that fits a model."""
    from tensorsmith.compiler.recipe.starter import starter_recipe

    path = Path(out, "recipe.yaml") if out.endswith("/") or Path(out).is_dir() else Path(out)
    if path.exists() and not force:
        raise RecipeError(
            f"{path} already exists, and was left as it is. Choose another --out, or pass --force"
        )
    text = starter_recipe(model, path.absolute().parent)
    if out == "-":
        sys.stdout.write(json.dumps({"text": text}) + "\n" if as_json else text)
        return
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text, encoding="utf-8")
    except OSError as error:
        raise RecipeError(f"cannot write {path}: {error.strerror}. Choose another --out") from error
    if as_json:
        show_json({"recipe": str(path)})
    else:
        show_lines([f"Wrote {path}. Next: tensorsmith compile {shlex.quote(str(path))}"])


def compile_recipe(
    recipe: Annotated[Path, typer.Argument(help="The recipe, a YAML file.")],
    out: Annotated[
        Path | None, typer.Option("--out", "-o", help="The artifact's folder. [default: build/NAME]")
    ] = None,
    as_json: AsJson = False,
    verbose: Verbose = False,
) -> None:
    """Export, optimize, build and validate a model, and write its artifact."""
    from tensorsmith.artifact import REPORT
    from tensorsmith.compiler import pipeline
    from tensorsmith.compiler.report import tables

    try:
        # Whatever the model's own code prints is no result.
        with redirect_stdout(sys.stderr):
            done = pipeline.compile_recipe(recipe, out, TerminalProgress())
    except GateError as error:
        if as_json:
            show_json({"status": "failed", "report": str(error.report), "error": str(error)})
        raise
    if as_json:
        sizes = {target: done.manifest.target_bytes(target) for target in done.manifest.targets}
        show_json({"status": "passed", "path": str(done.path), "bytes": sizes, **done.validation})
        return
    show_table(tables.summary(done.manifest, done.validation))
    show_lines([*tables.remarks(done.manifest, done.validation), f"Wrote {done.path}; see {REPORT} there"])


def schema() -> None:
    """Print the recipe's JSON Schema, for editors."""
    from tensorsmith.compiler.recipe import json_schema

    show_json(json_schema())
