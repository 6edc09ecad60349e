"""Runs the app on uvicorn, from the first connection to the end of the drain."""

from __future__ import annotations

import asyncio
import logging
import os
from collections.abc import Callable, Generator
from contextlib import contextmanager

import uvicorn

from tensorsmith.serving.http.app import App
from tensorsmith.serving.http.connection import Connection
from tensorsmith.serving.http.groups import routes_of
from tensorsmith.serving.http.keys import VARIABLE, Key
from tensorsmith.serving.http.port import BACKLOG, Port
from tensorsmith.serving.logs import log
from tensorsmith.serving.service import Service

POLL = 0.02
LAST_WORDS = 1.0
"""The time for telling the requests that the drain cuts off."""


class _Uvicorn(uvicorn.Server):
    @contextmanager
    def capture_signals(self) -> Generator[None, None, None]:
        """Its own handlers would skip the drain, and end the process by the signal."""
        yield


class Server:
    """For one event loop."""

    def __init__(self, service: Service, port: Port, key: Key | None) -> None:
        self._service, self._port, self._keyed = service, port, key is not None
        self._app = App(service, routes_of(service, keyed=self._keyed), key)
        self._uvicorn = _Uvicorn(
            uvicorn.Config(
                self._app,
                http=Connection,
                ws="none",
                lifespan="off",
                interface="asgi3",
                workers=1,
                log_config=None,
                # Its warnings are of clients' mistakes, with which a client could fill the log.
                log_level=logging.ERROR,
                access_log=False,
                proxy_headers=False,
                server_header=False,
                date_header=False,
                backlog=BACKLOG,
            )
        )
        self._stopping = asyncio.Event()
        self._hurried = False

    def stop(self) -> None:
        """Starts the drain. A second call cuts it short."""
        self._hurried = self._stopping.is_set()
        self._stopping.set()
        self._service.ready = False

    async def run(self) -> None:
        """Returns when it has drained and the engines are closed."""
        async with self._service.running():
            self._port.listen()
            self._announce()
            async with asyncio.TaskGroup() as tasks:
                tasks.create_task(self._uvicorn.serve([self._port.socket]))
                sweeper = tasks.create_task(self._close_stalled())
                await self._stopping.wait()
                await self._drain()
                sweeper.cancel()
        log("stopped")

    def _announce(self) -> None:
        release = self._service.release()
        if not (self._port.loopback or self._keyed):
            advice = f"anyone who can reach it can use the model. Set {VARIABLE}"
            log("no API key", logging.WARNING, address=self._port.url, advice=advice)
        log(
            "listening",
            address=self._port.url,
            model=self._service.name,
            version=release.version,
            target=release.engine.target,
            pid=os.getpid(),
        )

    async def _drain(self) -> None:
        """The port stays open throughout, so that probes and scrapes are answered and new work gets its 503."""
        drain, state = self._service.config.drain, self._uvicorn.server_state
        log("draining", requests=self._app.working)
        await _wait(lambda: self._hurried, drain.delay)
        self._app.closed = True
        await _wait(lambda: self._hurried or not (self._app.working or self._unsent()), drain.timeout)
        if self._app.working:
            log("requests cut off", logging.WARNING, requests=self._app.working)
        await _wait(lambda: self._uvicorn.started, LAST_WORDS)
        self._uvicorn.should_exit = True
        for task in state.tasks:
            task.cancel()
        await _wait(lambda: not self._connections(), LAST_WORDS)
        for connection in self._connections():
            connection.transport.abort()
        self._uvicorn.force_exit = True

    def _connections(self) -> list[Connection]:
        return [each for each in self._uvicorn.server_state.connections if isinstance(each, Connection)]

    def _unsent(self) -> bool:
        return any(each.transport.get_write_buffer_size() for each in self._connections())

    async def _close_stalled(self) -> None:
        patience = self._service.config.limits.idle
        while True:
            await asyncio.sleep(patience / 10)
            now = asyncio.get_running_loop().time()
            for connection in self._connections():
                connection.close_if_stalled(now, patience)


async def _wait(done: Callable[[], bool], seconds: float) -> None:
    loop = asyncio.get_running_loop()
    end = loop.time() + seconds
    while not done() and loop.time() < end:
        await asyncio.sleep(POLL)
