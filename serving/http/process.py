"""A process that is a server: its checks before the port listens, its limits, and its signals."""

from __future__ import annotations

import asyncio
import gc
import logging
import os
import resource
import signal
import sys
from contextlib import closing, suppress
from pathlib import Path

import uvloop

from tensorsmith.artifact.manifest import read_manifest
from tensorsmith.runtime.loading import choose_target
from tensorsmith.runtime.ranks import Launch, follow
from tensorsmith.serving.config import Config, ConfigFile
from tensorsmith.serving.http.keys import VARIABLE, read_key
from tensorsmith.serving.http.port import Port
from tensorsmith.serving.http.server import Server
from tensorsmith.serving.logs import log, write_logs
from tensorsmith.serving.service import Service

STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT)
OPEN_FILES = 65_536
OWN_FILES = 256
YOUNG_OBJECTS = 50_000
"""More than the requests in flight hold, so that the collector seldom walks what is about to be freed anyway."""


def serve(folder: Path, file: ConfigFile, host: str, port: int) -> None:
    """For the main thread. It returns when a signal has drained the server."""
    config = file.config
    manifest = read_manifest(folder)
    if split := manifest.targets[choose_target(manifest, config.target)].split:
        # A job's other processes end in here, and so never take the port.
        follow(folder, len(split.ranks), Launch(config.hosts, config.threads))
    key = read_key(os.environ)
    if config.admin and key is None:
        raise file.refuse(("admin",), f"the admin routes need an API key. Set {VARIABLE}, or remove `admin`")
    with closing(Port(host, port)) as bound:
        write_logs(sys.stderr)
        _allow_connections(config)
        # Until it serves there is nothing to drain, and what it loads is the folder as it stands.
        signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
        signal.signal(signal.SIGHUP, lambda *_: None)
        service = Service(folder, file)
        server = Server(service, bound, key)
        gc.set_threshold(YOUNG_OBJECTS)
        uvloop.run(_run(service, server))
    for number in (*STOP_SIGNALS, signal.SIGHUP):
        signal.signal(number, signal.SIG_DFL)


async def _run(service: Service, server: Server) -> None:
    loop = asyncio.get_running_loop()
    for number in STOP_SIGNALS:
        loop.add_signal_handler(number, server.stop)
    loop.add_signal_handler(signal.SIGHUP, service.reload)
    await server.run()


def _allow_connections(config: Config) -> None:
    """The usual limit of 1,024 open files would refuse connections before the gate could."""
    needed = config.load_shedding.max_concurrent + config.load_shedding.queue_size + OWN_FILES
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = max(OPEN_FILES, 2 * needed)
    if soft == resource.RLIM_INFINITY or soft >= wanted:
        return
    with suppress(OSError, ValueError):
        resource.setrlimit(
            resource.RLIMIT_NOFILE, (wanted if hard == resource.RLIM_INFINITY else min(wanted, hard), hard)
        )
    if (allowed := resource.getrlimit(resource.RLIMIT_NOFILE)[0]) < needed:
        log("too few open files", logging.WARNING, allowed=allowed, needed=needed, advice="raise ulimit -n")
