"""One request and its reply, as a route sees them."""

from __future__ import annotations

import asyncio
import time
from collections.abc import Mapping, Sequence
from typing import Any

import orjson
from starlette.types import Receive, Scope, Send

from tensorsmith.serving.calls import Refusal
from tensorsmith.serving.http.bodies import Unpacker, parse_object, too_large
from tensorsmith.serving.http.connection import CONNECTION, Connection
from tensorsmith.serving.metrics import NO_VERSION
from tensorsmith.serving.service import Service

JSON = "application/json"
EVENTS = "text/event-stream"

Headers = Sequence[tuple[bytes, bytes]]


class Exchange:
    """The app gives back its place and its body's room, and ends its stream, however the route ends."""

    status = 0
    """0 until the reply has begun."""
    version = NO_VERSION
    """The artifact that served it, which a route sets for the metrics."""
    streaming = False
    _entered = False
    _held = 0

    def __init__(self, service: Service, scope: Scope, receive: Receive, send: Send) -> None:
        self.arrived = time.perf_counter()
        self.connection: Connection = scope["state"][CONNECTION]
        self.start = self.connection.loop.time()
        """Its arrival on the event loop's clock."""
        self.deadline = self.start + service.config.limits.timeout
        """For `read` and `enter`. A route may move it."""
        self.params: Mapping[str, str] = scope["path_params"]
        self.headers: dict[bytes, bytes] = dict(scope["headers"])
        """By their names in lower case."""
        self._service, self._receive, self._send = service, receive, send
        self._sends_body: bool = scope["method"] != "HEAD"

    async def read(self) -> bytes:
        """The whole body, unpacked. For one call only."""
        limit = self._service.config.limits.body
        if int(self.headers.get(b"content-length", b"").strip().lstrip(b"0") or 0) > limit:
            raise too_large(limit)
        if self.connection.has_whole_request:
            body: bytes = (await self._receive()).get("body", b"")
            self._hold(len(body))
        else:
            body = await self._await_body()
        if (encoding := self.headers.get(b"content-encoding")) and encoding.lower() != b"identity":
            return await self._unpack(Unpacker(encoding.lower(), body))
        return body

    async def read_json(self) -> dict[str, Any]:
        return parse_object(await self.read())

    async def enter(self) -> None:
        """Takes a place in service, which lasts until the route returns."""
        await self._service.gate.enter(self.deadline)
        self._entered = True

    async def reply(self, body: bytes, media: str = JSON, status: int = 200, headers: Headers = ()) -> None:
        self.connection.wire.hold_next = self._sends_body
        await self._send(self._head(status, media, [(b"content-length", b"%d" % len(body)), *headers]))
        await self._send({"type": "http.response.body", "body": body})
        self.connection.task = None

    async def reply_json(self, content: object, status: int = 200, headers: Headers = ()) -> None:
        await self.reply(orjson.dumps(content), JSON, status, headers)

    async def event(self, data: bytes) -> None:
        """Sends a server-sent event of one line. After the first, a failure is an event too."""
        if not self.streaming:
            self.streaming = True
            unbuffered = [(b"cache-control", b"no-cache"), (b"x-accel-buffering", b"no")]
            await self._send(self._head(200, EVENTS, unbuffered))
        await self._send({"type": "http.response.body", "body": b"data: %b\n\n" % data, "more_body": True})

    async def end_stream(self) -> None:
        await self._send({"type": "http.response.body"})

    def release(self) -> None:
        gate = self._service.gate
        gate.drop(self._held)
        if self._entered:
            gate.leave()

    def _head(self, status: int, media: str, headers: list[tuple[bytes, bytes]]) -> dict[str, object]:
        self.status = status
        headers.append((b"content-type", media.encode()))
        if not self._service.ready:
            headers.append((b"connection", b"close"))
        return {"type": "http.response.start", "status": status, "headers": headers}

    def _hold(self, size: int) -> None:
        """`size` takes the place of what it held before."""
        gate, limit = self._service.gate, self._service.config.limits.body
        if size > limit:
            raise too_large(limit)
        if self._held:
            gate.drop(self._held)
            self._held = 0
        gate.hold(size)
        self._held = size

    async def _await_body(self) -> bytes:
        """Room is taken as bytes come, so a length that lies takes none."""
        pieces: list[bytes] = []
        try:
            async with asyncio.timeout_at(self.deadline):
                while True:
                    message = await self._receive()
                    pieces.append(message.get("body", b""))
                    self._hold(self._held + len(pieces[-1]))
                    if not message.get("more_body"):
                        return b"".join(pieces)
        except TimeoutError:
            raise Refusal(
                408, "the body did not arrive in time. Check Content-Length, or raise limits.timeout"
            ) from None

    async def _unpack(self, unpacker: Unpacker) -> bytes:
        pieces: list[bytes] = []
        size = 0
        while not unpacker.done:
            if pieces:
                await asyncio.sleep(0)
            pieces.append(unpacker.next())
            size += len(pieces[-1])
            self._hold(max(size, self._held))
        return b"".join(pieces)
