"""Runs the app on uvicorn's HTTP protocol, from the first connection to the end of the drain."""

from __future__ import annotations

import asyncio
import logging
import os
from collections.abc import Callable

import uvicorn
from uvicorn.server import ServerState

from tensorsmith.serving.http.accepting import Acceptor
from tensorsmith.serving.http.app import App
from tensorsmith.serving.http.connection import Connection
from tensorsmith.serving.http.groups import routes_of
from tensorsmith.serving.http.keys import VARIABLE, Key
from tensorsmith.serving.http.port import Port
from tensorsmith.serving.logs import log
from tensorsmith.serving.service import Service

POLL = 0.02
LAST_WORDS = 1.0
"""The time for telling the requests that the drain cuts off."""


class Server:
    """For one event loop."""

    def __init__(self, service: Service, port: Port, key: Key | None) -> None:
        self._service, self._port, self._keyed = service, port, key is not None
        self._app = App(service, routes_of(service, keyed=self._keyed), key)
        self._config = uvicorn.Config(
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
        )
        self._config.load()
        self._state = ServerState()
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
            acceptor = Acceptor(self._port.socket, lambda: Connection(self._config, self._state, {}))
            sweeper = asyncio.create_task(self._close_stalled())
            try:
                self._announce()
                await self._stopping.wait()
                await self._drain()
            finally:
                sweeper.cancel()
                acceptor.close()
                await self._hang_up()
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
        drain = self._service.config.drain
        log("draining", requests=self._app.working)
        await _wait(lambda: self._hurried, drain.delay)
        self._app.closed = True
        await _wait(lambda: self._hurried or not (self._app.working or self._unsent()), drain.timeout)
        if self._app.working:
            log("requests cut off", logging.WARNING, requests=self._app.working)

    async def _hang_up(self) -> None:
        # What has already been sent to us gets its reply.
        await asyncio.sleep(POLL)
        for connection in self._connections():
            if connection.task:
                connection.task.cancel()
            else:
                connection.shutdown()
        await _wait(lambda: not (self._state.tasks or self._unsent()), LAST_WORDS)
        for connection in self._connections():
            connection.transport.abort()
        await _wait(lambda: not (self._state.tasks or self._state.connections), LAST_WORDS)

    def _connections(self) -> list[Connection]:
        return [each for each in self._state.connections if isinstance(each, Connection)]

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
