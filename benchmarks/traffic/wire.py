"""Requests as bytes, a connection that times them one after another, and a server with a configuration."""

from __future__ import annotations

import asyncio
import json
import re
import tempfile
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

import orjson

from benchmarks.serving import work
from tensorsmith.signature import Batch

LENGTH = re.compile(rb"content-length: (\d+)", re.IGNORECASE)


def post(path: str, body: bytes) -> bytes:
    return b"POST %b HTTP/1.1\r\nhost: localhost\r\ncontent-length: %d\r\n\r\n%b" % (
        path.encode(),
        len(body),
        body,
    )


def infer_body(batch: Batch, **parameters: object) -> bytes:
    inputs = orjson.loads(work.infer_body(0, batch))["inputs"]
    return orjson.dumps({"inputs": inputs, "parameters": parameters})


class Line:
    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self._reader, self._writer = reader, writer

    @classmethod
    async def to(cls, port: int) -> Line:
        return cls(*await asyncio.open_connection("127.0.0.1", port))

    async def ask(self, request: bytes) -> tuple[float, bytes]:
        """The seconds that it took, and the reply's body. Any status but 200 ends the benchmark."""
        started = time.perf_counter()
        self._writer.write(request)
        head = await self._reader.readuntil(b"\r\n\r\n")
        body = await self._reader.readexactly(int(LENGTH.findall(head)[0]))
        seconds = time.perf_counter() - started
        if not head.startswith(b"HTTP/1.1 200"):
            raise RuntimeError(f"a request failed: {head + body!r}")
        return seconds, body

    def close(self) -> None:
        self._writer.close()


@contextmanager
def serve(artifact: Path, config: Mapping[str, object], cold: object = None) -> Iterator[work.Served]:
    """`cold` is the content of `cold.json`, which lies beside the configuration."""
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "cold.json").write_text(json.dumps(cold))
        (path := Path(folder, "serve.yaml")).write_text(json.dumps(config, default=str))
        with work.serve(artifact, "--config", str(path)) as served:
            yield served
