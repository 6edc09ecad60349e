"""`serve`: an artifact behind HTTP."""

from __future__ import annotations

from importlib.util import find_spec
from pathlib import Path
from typing import Annotated

import typer

from tensorsmith.cli.options import Folder, Hosts, Target, Threads, Verbose, read_replicas
from tensorsmith.errors import MissingExtraError
from tensorsmith.paths import expand_home

PACKAGES = ("uvicorn", "uvloop", "httptools", "starlette", "orjson", "prometheus_client")


def serve(
    folder: Folder,
    host: Annotated[str, typer.Option(help="The address to listen on. 0.0.0.0 is all.")] = "127.0.0.1",
    port: Annotated[
        int, typer.Option(min=0, max=65535, help="0 takes a free one, which the log names.")
    ] = 8000,
    config: Annotated[
        Path | None, typer.Option("--config", "-c", metavar="FILE", help="A serve.yaml. Options override it.")
    ] = None,
    target: Target = None,
    threads: Threads = None,
    replicas: Annotated[
        str | None,
        typer.Option(metavar="auto|N", help="Copies of the engine. [default: auto, one a NUMA node]"),
    ] = None,
    hosts: Hosts = None,
    allow_unvalidated: Annotated[
        bool, typer.Option("--allow-unvalidated", help="Serve a target that has not passed validation.")
    ] = False,
    verbose: Verbose = False,
) -> None:
    """Serve the artifact over HTTP. With TENSORSMITH_API_KEY set, requests need that key."""
    for package in PACKAGES:
        if find_spec(package) is None:
            raise MissingExtraError("`serve`", package, "serve")
    from tensorsmith.runtime.loading import check_threads
    from tensorsmith.serving.config import ConfigFile
    from tensorsmith.serving.http import process

    file = ConfigFile(
        config,
        target=target,
        threads=check_threads(threads),
        replicas=read_replicas(replicas),
        hosts=hosts,
        allow_unvalidated=allow_unvalidated or None,
    )
    process.serve(expand_home(folder), file, host, port)
