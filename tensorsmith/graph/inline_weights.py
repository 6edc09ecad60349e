"""Parses an ONNX file without copying the large weights inside it, by walking protobuf's wire format."""

from __future__ import annotations

import io
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

import onnx
from google.protobuf.message import DecodeError

LARGE_BYTES = 1 << 20

# Field numbers in ModelProto, GraphProto and TensorProto, and protobuf's wire types.
GRAPH, INITIALIZER, RAW_DATA = 7, 5, 9
VARINT, SIZED = 0, 2
FIXED_BYTES = {1: 8, 5: 4}


def parse(path: Path) -> onnx.ModelProto:
    """The model, in which each large initializer is external data that lies in the file itself."""
    with path.open("rb") as file:
        model, (graphs, rest) = onnx.ModelProto(), _separate(file, 0, file.seek(0, io.SEEK_END), GRAPH)
        model.ParseFromString(rest)
        for graph in graphs:
            initializers, rest = _separate(file, *graph, INITIALIZER)
            model.graph.MergeFromString(rest)
            for initializer in initializers:
                contents, rest = _separate(file, *initializer, RAW_DATA)
                tensor = model.graph.initializer.add()
                tensor.ParseFromString(rest)
                for start, end in contents[-1:]:
                    tensor.data_location = onnx.TensorProto.EXTERNAL
                    for key, value in {"location": path.name, "offset": start, "length": end - start}.items():
                        tensor.external_data.add(key=key, value=str(value))
    return model


def _separate(file: BinaryIO, start: int, end: int, wanted: int) -> tuple[list[tuple[int, int]], bytes]:
    """Where the large fields numbered `wanted` lie in a message, and the message without them."""
    large, rest = [], bytearray()
    for number, first, content, last in _fields(file, start, end):
        if number == wanted and last - content >= LARGE_BYTES:
            large.append((content, last))
        else:
            file.seek(first)
            rest += file.read(last - first)
    return large, bytes(rest)


def _fields(file: BinaryIO, position: int, end: int) -> Iterator[tuple[int, int, int, int]]:
    """Each field's number, and the places of its tag, its content and its end."""
    while position < end:
        file.seek(position)
        number, kind = divmod(_varint(file), 8)
        if number == 0 or kind not in (VARINT, SIZED, *FIXED_BYTES):
            raise DecodeError("not a field")
        value = FIXED_BYTES.get(kind) or _varint(file)
        content = file.tell()
        last = content if kind == VARINT else content + value
        if last > end:
            raise DecodeError("a field is cut short")
        yield number, position, content, last
        position = last


def _varint(file: BinaryIO) -> int:
    value = 0
    for shift in range(0, 70, 7):
        if not (byte := file.read(1)):
            break
        value |= (byte[0] & 0x7F) << shift
        if byte[0] < 0x80:
            return value
    raise DecodeError("a number is cut short")
