"""A store in Redis or Valkey. The commands that arrive while one round trip is under way share the next."""

from __future__ import annotations

import asyncio
import logging
import math
import re
from contextlib import suppress
from typing import Any
from urllib.parse import urlsplit

from redis.asyncio import Connection, ConnectionPool
from redis.exceptions import ConnectionError as Disconnected
from redis.exceptions import RedisError, ResponseError

from tensorsmith.serving.logs import log
from tensorsmith.serving.traffic.breaker import Breaker
from tensorsmith.serving.traffic.stores import StoreDownError

MOST_LEFT_BYTES = 32 << 20
"""Values that nobody waits for are dropped beyond this."""
CONNECT_SECONDS = 2.0
PATIENCE = 1 / 3
"""The share of a request's remaining time that one lookup may take."""
NOT_A_STRING = b"?"
"""Stands for a hash or a list under one of our keys. It is no valid value of any level."""

Command = tuple[str | bytes | int, ...]
Asked = list[tuple[Command, asyncio.Future[bytes | None] | None]]


def connection_to(url: str) -> Connection:
    """Raises `ValueError` or `TypeError` for a URL that names no store. Nothing is opened."""
    parts = urlsplit(url := re.sub("(?i)^valkey", "redis", url))
    # The library would take these for localhost and database 0.
    if not (
        parts.path if parts.scheme == "unix" else parts.hostname and re.fullmatch(r"/?\d*/?", parts.path)
    ):
        raise ValueError
    pool = ConnectionPool.from_url(url, protocol=2, socket_timeout=None)
    connection: Connection = pool.make_connection()  # type: ignore[no-untyped-call]
    return connection


class RedisStore:
    """For one event loop. No caller waits longer than `timeout` for its round trip, nor for the one before."""

    def __init__(self, url: str, timeout: float, breaker: Breaker) -> None:
        self._connection = connection_to(url)
        self._timeout, self._breaker = timeout, breaker
        self._asked: Asked = []
        self._left_bytes = 0
        self._sending: asyncio.Task[None] | None = None
        self._connecting: asyncio.Task[None] | None = None
        self._trouble = ""

    async def get(self, key: str, renew: float | None = None, deadline: float = math.inf) -> bytes | None:
        reply = self._ask(("GET", key) if renew is None else ("GETEX", key, "PX", _ms(renew)))
        if (seconds := PATIENCE * (deadline - asyncio.get_running_loop().time())) >= 2 * self._timeout:
            return await reply
        try:
            return await asyncio.wait_for(reply, seconds)
        except TimeoutError:
            raise StoreDownError from None

    async def put(self, key: str, value: bytes, ttl: float) -> None:
        await self._ask(("SET", key, value, "PX", _ms(ttl)))

    def leave(self, key: str, value: bytes, ttl: float) -> None:
        if self._left_bytes + len(value) <= MOST_LEFT_BYTES:
            self._left_bytes += len(value)
            self._queue(("SET", key, value, "PX", _ms(ttl)), None)

    async def swap(self, key: str, value: bytes) -> bytes | None:
        return await self._ask(("SET", key, value, "XX", "GET", "KEEPTTL"))

    async def open(self) -> None:
        """Connects ahead of the first request. A store that is not there yet is no error."""
        with suppress(RedisError, OSError):
            await self._connected()

    async def close(self) -> None:
        for task in (self._sending, self._connecting):
            if task:
                task.cancel()
        await self._connection.disconnect(nowait=True)

    def _ask(self, command: Command) -> asyncio.Future[bytes | None]:
        self._queue(command, reply := asyncio.get_running_loop().create_future())
        return reply

    def _queue(self, command: Command, reply: asyncio.Future[bytes | None] | None) -> None:
        self._asked.append((command, reply))
        if self._sending is None:
            self._sending = asyncio.create_task(self._send_all())

    async def _send_all(self) -> None:
        try:
            while self._asked:
                asked, self._asked, self._left_bytes = self._asked, [], 0
                if not await self._send(asked):
                    # Those behind it have waited as long.
                    asked += self._asked
                    self._asked, self._left_bytes = [], 0
                for _, reply in asked:
                    if reply and not reply.done():
                        reply.set_exception(StoreDownError())
        finally:
            self._sending = None

    async def _send(self, asked: Asked) -> bool:
        with self._breaker.trial() as trial:
            if not trial.allowed:
                return False
            try:
                async with asyncio.timeout(self._timeout):
                    reused = self._connection.is_connected
                    try:
                        await self._round_trip(asked)
                    except Disconnected:
                        # Stores and proxies close idle connections, which says nothing of their health.
                        if not reused:
                            raise
                        await self._connection.disconnect(nowait=True)
                        await self._round_trip(asked)
            except Exception as error:  # Whatever is at that address may answer with anything.
                trial.worked = False
                self._complain(error)
                if self._connecting is None:
                    await self._connection.disconnect(nowait=True)
                return False
            trial.worked = True
            return True

    async def _round_trip(self, asked: Asked) -> None:
        await self._connected()
        await self._connection.send_packed_command(
            self._connection.pack_commands(command for command, _ in asked), check_health=False
        )
        for _, reply in asked:
            await self._read_into(reply)

    async def _read_into(self, reply: asyncio.Future[bytes | None] | None) -> None:
        try:
            value: Any = await self._connection.read_response(disable_decoding=True)
        except ResponseError as error:
            if not str(error).startswith("WRONGTYPE"):
                # A full or read-only store still answers the other commands.
                self._complain(error)
                return
            value = NOT_A_STRING
        if reply and not reply.done():
            reply.set_result(value if isinstance(value, bytes) else None)

    async def _connected(self) -> None:
        """A handshake takes several round trips, so it outlives the callers that give up on it."""
        if self._connecting is None and not self._connection.is_connected:
            self._connecting = asyncio.create_task(self._connect())
        if self._connecting:
            await asyncio.wait([self._connecting])
            if not self._connection.is_connected:
                raise ConnectionError

    async def _connect(self) -> None:
        try:
            async with asyncio.timeout(max(CONNECT_SECONDS, self._timeout)):
                await self._connection.connect()  # type: ignore[no-untyped-call]
            self._trouble = ""
        except Exception as error:
            self._complain(error)
            await self._connection.disconnect(nowait=True)
        finally:
            self._connecting = None

    def _complain(self, error: Exception) -> None:
        """Once for each connection. Only the kind is logged, since a store's message may quote a key."""
        if not self._trouble:
            self._trouble = type(error).__name__
            log("store failed", logging.WARNING, error=self._trouble)


def _ms(seconds: float) -> int:
    return math.ceil(seconds * 1000)
