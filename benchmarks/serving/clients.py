"""A light HTTP client for loads that wrk cannot make: an open loop, and replies checked by their version."""

from __future__ import annotations

import asyncio
import time
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import httptools
import numpy as np
import orjson

from benchmarks.serving.work import INFER, TOLERANCE
from tensorsmith.signature import Array

RIGHT, SHED, WRONG, FAILED = "right", "shed", "wrong", "failed"
PATIENCE = 40.0
MOST_CONNECTIONS = 4096
"""Well above what the server holds by default, so that it is the server that sheds."""


@dataclass(frozen=True, slots=True)
class Outcome:
    due: float
    """When it should have been sent. Its latency counts from then, so a slow client hides nothing."""
    seconds: float
    kind: str
    version: str = ""


class _Line(asyncio.Protocol):
    """One connection, with at most one request on it."""

    transport: asyncio.Transport

    def __init__(self, ended: Callable[[_Line, int], None]) -> None:
        self._ended = ended
        self._parser = httptools.HttpResponseParser(self)
        self.request: tuple[int, float] | None = None
        self.body = b""
        self.told_to_retry = False

    def connection_made(self, transport: Any) -> None:
        self.transport = transport

    def data_received(self, data: bytes) -> None:
        self._parser.feed_data(data)

    def on_header(self, name: bytes, value: bytes) -> None:
        self.told_to_retry |= name.lower() == b"retry-after"

    def on_body(self, body: bytes) -> None:
        self.body += body

    def on_message_complete(self) -> None:
        self._ended(self, self._parser.get_status_code())

    def connection_lost(self, exc: Exception | None) -> None:
        if self.request:
            self._ended(self, 0)


class Clients:
    """Opens a connection whenever none is free, and past the most waits for one. Nothing is tried twice."""

    def __init__(
        self, port: int, bodies: Sequence[bytes], answers: Mapping[str, Sequence[Array]], key: str = ""
    ) -> None:
        """`answers` has, for each version, the answer to each body."""
        head = f"POST {INFER} HTTP/1.1\r\nhost: localhost\r\n" + f"authorization: Bearer {key}\r\n" * bool(
            key
        )
        self._requests = [
            b"%bcontent-length: %d\r\n\r\n%b" % (head.encode(), len(each), each) for each in bodies
        ]
        self._port, self._answers = port, answers
        self._judge = lru_cache(4 * len(bodies))(self._judge_answer)
        self._free: list[_Line] = []
        self._held_back: deque[tuple[int, float]] = deque()
        self._opening: set[asyncio.Task[None]] = set()
        self._again = False
        self._sent = 0
        self.connections = 0
        self.outcomes: list[Outcome] = []

    async def open_loop(self, rate: float, seconds: float) -> None:
        """Sends on schedule, whatever becomes of earlier requests, and does not wait for the last."""
        start, sent, total = time.perf_counter(), 0, int(rate * seconds)
        while sent < total:
            now = time.perf_counter()
            while sent < total and (due := start + sent / rate) <= now:
                self._send(due)
                sent += 1
            await asyncio.sleep(0.001)

    def keep(self, requests: int) -> None:
        """Keeps that many in flight until `settle`."""
        self._again = True
        for _ in range(requests):
            self._send(time.perf_counter())

    async def settle(self) -> list[Outcome]:
        """All since the last call. A request with no reply in time has failed."""
        self._again, end = False, time.perf_counter() + PATIENCE
        while len(self.outcomes) < self._sent and time.perf_counter() < end:
            await asyncio.sleep(0.01)
        outcomes = self.outcomes + [Outcome(end - PATIENCE, PATIENCE, FAILED)] * (
            self._sent - len(self.outcomes)
        )
        self.outcomes, self._sent = [], 0
        return outcomes

    def _send(self, due: float) -> None:
        request = self._sent % len(self._requests), due
        self._sent += 1
        while self._free:
            if not (line := self._free.pop()).transport.is_closing():
                self._write(line, request)
                return
        if self.connections >= MOST_CONNECTIONS:
            self._held_back.append(request)
            return
        self.connections += 1
        self._opening.add(task := asyncio.create_task(self._open(request)))
        task.add_done_callback(self._opening.discard)

    async def _open(self, request: tuple[int, float]) -> None:
        loop = asyncio.get_running_loop()
        try:
            _, line = await loop.create_connection(lambda: _Line(self._end), "127.0.0.1", self._port)
        except OSError:
            self.outcomes.append(Outcome(request[1], time.perf_counter() - request[1], FAILED))
            return
        self._write(line, request)

    def _write(self, line: _Line, request: tuple[int, float]) -> None:
        line.request, line.body, line.told_to_retry = request, b"", False
        line.transport.write(self._requests[request[0]])

    def _end(self, line: _Line, status: int) -> None:
        if line.request is None:
            raise RuntimeError("a reply came that nothing had asked for")
        (number, due), line.request, now = line.request, None, time.perf_counter()
        refusal = SHED if status == 503 and line.told_to_retry else FAILED
        kind, version = self._judge(number, line.body) if status == 200 else (refusal, "")
        self.outcomes.append(Outcome(due, now - due, kind, version))
        if self._held_back and not line.transport.is_closing():
            self._write(line, self._held_back.popleft())
        else:
            self._free.append(line)
        if self._again:
            self._send(now)

    def _judge_answer(self, number: int, body: bytes) -> tuple[str, str]:
        reply = orjson.loads(body)
        version, found = reply["model_version"], np.array(reply["outputs"][0]["data"])
        if version not in self._answers or found.shape != (expected := self._answers[version][number]).shape:
            return WRONG, version
        return RIGHT if np.abs(found - expected).max() <= TOLERANCE else WRONG, version


def percentile_ms(outcomes: Sequence[Outcome], kind: str, percent: float) -> float:
    seconds = [each.seconds for each in outcomes if each.kind == kind]
    return 1000 * float(np.percentile(seconds, percent)) if seconds else float("nan")


def counts(outcomes: Sequence[Outcome]) -> list[str]:
    """Of the right, the shed, the wrong and the failed."""
    return [f"{sum(each.kind == kind for each in outcomes):,}" for kind in (RIGHT, SHED, WRONG, FAILED)]
