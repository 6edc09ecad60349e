"""The command that adds an artifact to a Triton model repository."""

from __future__ import annotations

from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import typer

from tensorsmith.cli.options import AsJson, Folder, Target, Verbose
from tensorsmith.cli.terminal import TerminalProgress, show_json, show_lines

JOINERS = {"triton": "Triton's dynamic batcher", "tensorsmith": "tensorsmith, inside the backend"}


def ship(
    folder: Folder,
    triton: Annotated[
        Path, typer.Option(metavar="REPO", help="The model repository. It is made if missing.")
    ],
    target: Target = None,
    name: Annotated[str | None, typer.Option(help="The model's name there. [default: the recipe's]")] = None,
    backend: Annotated[
        str | None,
        typer.Option(
            metavar="python|onnxruntime|tensorrt",
            help="[default: Triton's own where the engine needs nothing of ours, else python]",
        ),
    ] = None,
    wrap: Annotated[
        bool,
        typer.Option(
            "--wrap",
            help="Give each tensor a first axis of size 1, so that Triton gathers requests of any shape.",
        ),
    ] = False,
    allow_unvalidated: Annotated[
        bool, typer.Option("--allow-unvalidated", help="Ship a target that has not passed validation.")
    ] = False,
    replace_config: Annotated[
        bool,
        typer.Option("--replace-config", help="Write config.pbtxt anew, and keep the old one beside it."),
    ] = False,
    as_json: AsJson = False,
    verbose: Verbose = False,
) -> None:
    """Add the artifact to a Triton model repository, as its model's next version."""
    from tensorsmith.serving.shipping import shipment

    done = shipment.ship(
        folder,
        triton,
        target=target,
        name=name,
        backend=backend,
        wrap=wrap,
        allow_unvalidated=allow_unvalidated,
        replace_config=replace_config,
        progress=TerminalProgress(),
    )
    if as_json:
        show_json(asdict(done))
        return
    show_lines(
        [
            f"{done.path}: {'added' if done.added else 'already holds'} the {done.target} target of {done.id[:12]}",
            f"Backend: {done.backend}, since {done.reason}",
            *([f"Requests are joined by {JOINERS[done.batching]}"] if done.batching in JOINERS else []),
            f"config.pbtxt: {done.config}",
            *done.notes,
        ]
    )
