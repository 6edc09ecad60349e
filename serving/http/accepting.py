"""Accepts every connection that waits, in each turn of the event loop.

libuv accepts one a turn. Under load a turn is long, so new clients and probes would sit in the kernel's backlog,
where nothing can answer them or shed them.
"""

from __future__ import annotations

import asyncio
import logging
import socket
from collections.abc import Callable

from tensorsmith.serving.logs import log

MOST_AT_ONCE = 1024
REST = 1.0


class Acceptor:
    def __init__(self, listener: socket.socket, protocol: Callable[[], asyncio.Protocol]) -> None:
        self._listener, self._protocol = listener, protocol
        self._loop = asyncio.get_running_loop()
        self._opening: set[asyncio.Task[None]] = set()
        self._rest: asyncio.TimerHandle | None = None
        listener.setblocking(False)
        self._listen()

    def close(self) -> None:
        self._loop.remove_reader(self._listener)
        if self._rest:
            self._rest.cancel()
        self._listener.close()

    def _listen(self) -> None:
        self._loop.add_reader(self._listener, self._accept)

    def _accept(self) -> None:
        for _ in range(MOST_AT_ONCE):
            try:
                client = self._listener.accept()[0]
            except BlockingIOError:
                return
            except ConnectionError:
                continue
            except OSError as error:
                log("cannot accept", logging.ERROR, cause=error.strerror, advice="raise ulimit -n")
                self._loop.remove_reader(self._listener)
                self._rest = self._loop.call_later(REST, self._listen)
                return
            self._opening.add(task := self._loop.create_task(self._open(client)))
            task.add_done_callback(self._opening.discard)

    async def _open(self, client: socket.socket) -> None:
        try:
            await self._loop.connect_accepted_socket(self._protocol, client)
        except OSError:
            client.close()
