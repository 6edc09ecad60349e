"""Unpacks and parses a request's body, within bounds."""

from __future__ import annotations

import zlib
from typing import Any

import orjson

from tensorsmith.errors import InputError
from tensorsmith.serving.calls import Refusal
from tensorsmith.units import format_bytes

WINDOWS = {b"gzip": 31, b"x-gzip": 31, b"deflate": 15}
"""zlib's `wbits` for each Content-Encoding."""
PIECE = 1 << 20


def too_large(limit: int) -> Refusal:
    return Refusal(
        413,
        f"the body is larger than the limit of {format_bytes(limit)}. Send less at once, or raise limits.body",
    )


class Unpacker:
    """Gives a packed body a piece at a time, so that the reader can count it before there is more."""

    def __init__(self, encoding: bytes, packed: bytes) -> None:
        if (window := WINDOWS.get(encoding)) is None:
            raise Refusal(415, "the Content-Encoding is not one that is taken. Use gzip, deflate or none")
        self._name = encoding.decode()
        self._stream = zlib.decompressobj(window)
        self._rest = memoryview(packed)

    @property
    def done(self) -> bool:
        return self._stream.eof

    def next(self) -> bytes:
        stream = self._stream
        if not (packed := stream.unconsumed_tail):
            packed, self._rest = bytes(self._rest[:PIECE]), self._rest[PIECE:]
        try:
            piece = stream.decompress(packed, PIECE)
        except zlib.error as error:
            raise self._broken(str(error)) from None
        if stream.eof and (stream.unused_data or self._rest):
            raise self._broken("more follows its end")
        if not (stream.eof or packed or piece):
            raise self._broken("it is cut short")
        return piece

    def _broken(self, cause: str) -> InputError:
        return InputError(f"the body is not valid {self._name} ({cause}). Check Content-Encoding")


def parse_object(text: bytes | memoryview) -> dict[str, Any]:
    try:
        content = orjson.loads(text)
    except orjson.JSONDecodeError as error:
        raise InputError(f"the body is not valid JSON: {error}") from None
    if type(content) is not dict:
        raise InputError("the body is JSON, but not an object. Send {...}")
    return content
