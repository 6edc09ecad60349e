"""uvicorn's connection, with what it leaves out: bounded headers, declined upgrades, stalls and leaving."""

from __future__ import annotations

import asyncio
from typing import Any, cast

import httptools
import orjson
from uvicorn.protocols.http.httptools_impl import STATUS_LINE, HttpToolsProtocol

from tensorsmith.serving.http.wire import Wire

MOST_HEADER_BYTES = 64 << 10
CONNECTION = "connection"
"""Its key in the `state` of each request's scope."""


class Connection(HttpToolsProtocol):
    task: asyncio.Task[Any] | None = None
    """The request that is owed a reply."""
    lost = False
    _unanswered_bytes = 0
    """What has come since the last piece of a body, or the last reply."""
    _replies = 0
    _progress = (-1, 0)
    _since = 0.0

    @property
    def has_whole_request(self) -> bool:
        return not self.cycle.more_body

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self.app_state = {CONNECTION: self}
        self.wire = Wire(transport)
        self.transport = cast(asyncio.Transport, self.wire)

    def connection_lost(self, exc: Exception | None) -> None:
        super().connection_lost(exc)
        self.lost = True
        self.app_state = {}
        if self.task:
            self.task.cancel()

    def data_received(self, data: bytes) -> None:
        if self._unanswered_bytes > MOST_HEADER_BYTES:
            self._refuse(431, f"the headers are longer than {MOST_HEADER_BYTES:,} bytes. Send fewer")
            return
        self._unanswered_bytes += len(data)
        while data:
            try:
                self.parser.feed_data(data)
                return
            except httptools.HttpParserUpgrade as upgrade:
                data = self._decline_upgrade(data[upgrade.args[0] :])
            except httptools.HttpParserError:
                self._refuse(
                    400, "the request is not valid HTTP/1.1. Check its first line, headers and lengths"
                )
                return

    def on_body(self, body: bytes) -> None:
        self._unanswered_bytes = 0
        HttpToolsProtocol.on_body(self, body)

    def on_response_complete(self) -> None:
        self._unanswered_bytes = 0
        self._replies += 1
        if self.pipeline:
            HttpToolsProtocol.on_response_complete(self)
        elif not self.transport.is_closing():
            # A body that was refused unread would stay for as long as its connection, outside every limit.
            self.cycle.body = bytearray()
            # `close_if_stalled` takes the place of a timer for each request.
            self.flow.resume_reading()

    def close_if_stalled(self, now: float, patience: float) -> None:
        """Called now and then. A client stalls by sending no whole head of a request, or by reading no reply."""
        progress = self._replies, self.transport.get_write_buffer_size()
        if progress != self._progress or (self.task and not progress[1]):
            self._progress, self._since = progress, now
        elif now - self._since >= patience:
            self.transport.abort()

    def _should_upgrade(self) -> bool:
        """Has uvicorn pass over a request that offers an upgrade, until `_decline_upgrade` gives it again."""
        return True

    def _decline_upgrade(self, rest: bytes) -> bytes:
        """The same request without its offer, for a new parser.

        Java's client and `curl --http2` offer HTTP/2, and the parser would take their body for that protocol.
        """
        if (method := self.parser.get_method()) == b"CONNECT":
            self._refuse(405, "this server is no proxy. Use GET or POST")
            return b""
        lines = [b"%b %b HTTP/%b" % (method, self.url, self.parser.get_http_version().encode())]
        lines += [b"%b: %b" % header for header in self.headers if header[0] != b"upgrade"]
        self.parser = httptools.HttpRequestParser(self)
        return b"\r\n".join([*lines, b"", rest])

    def _refuse(self, status: int, message: str) -> None:
        body = orjson.dumps({"error": message})
        head = b"content-type: application/json\r\ncontent-length: %d\r\nconnection: close\r\n\r\n" % len(
            body
        )
        if self.task is None or not self.cycle.response_started:
            self.wire.hold_next = False
            self.transport.write(STATUS_LINE[status] + head + body)
        self.transport.close()
