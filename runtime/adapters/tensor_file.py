"""Reads a safetensors file. Unlike that library, it names the tensor at fault, and lets other threads run."""

from __future__ import annotations

import json
import math
import os
from collections.abc import Iterator, Sequence
from typing import Any, BinaryIO, NamedTuple

import numpy as np

from tensorsmith.errors import AdapterError
from tensorsmith.runtime.adapters.float16 import widen
from tensorsmith.signature import Array
from tensorsmith.units import format_bytes

MOST_HEADER_BYTES = 16 << 20
CHUNK_BYTES = 4 << 20
STORED_AS = {"F64": "<f8", "F32": "<f4", "F16": "<f2", "BF16": "<u2", "I64": "<i8"}
AGAIN = "Copy or save it again"


class Tensor(NamedTuple):
    key: str
    dtype: str
    shape: tuple[int, ...]
    start: int
    stop: int


class TensorFile:
    def __init__(self, file: BinaryIO, name: str) -> None:
        self._descriptor, self._name = file.fileno(), name
        self._opened = os.fstat(self._descriptor)
        size, opening = self._opened.st_size, os.pread(self._descriptor, 9, 0)
        length = int.from_bytes(opening[:8], "little")
        if opening.startswith(b"version h"):
            raise AdapterError(f"{name} is a Git LFS pointer, not the weights. Run `git lfs pull`")
        if opening[8:] not in (b"{", b""):
            raise AdapterError(f"{name} is not a safetensors file. {AGAIN}")
        if size < 8 + length:
            raise AdapterError(f"{name} is cut short within its header, at {size:,} bytes. {AGAIN}")
        if length > MOST_HEADER_BYTES:
            raise AdapterError(
                f"{name} has a header of {format_bytes(length)}, and the limit is {format_bytes(MOST_HEADER_BYTES)}"
            )
        try:
            header = json.loads(os.pread(self._descriptor, length, 8))
            header.pop("__metadata__", None)
        except (ValueError, RecursionError, AttributeError):
            raise AdapterError(f"{name} has a damaged header. {AGAIN}") from None
        end = 8 + length
        self.tensors = {key: self._describe(key, entry, end) for key, entry in header.items()}
        for tensor in sorted(self.tensors.values(), key=lambda each: (each.start, each.stop)):
            if tensor.start != end:
                raise AdapterError(f"{name} is damaged: {tensor.key!r} is out of place. {AGAIN}")
            if (end := tensor.stop) > size:
                raise self._cut_short(tensor)
        if end < size:
            raise AdapterError(f"{name} has {format_bytes(size - end)} that belong to no tensor. {AGAIN}")

    def read(self, tensor: Tensor) -> Array:
        return self.stack([tensor]).reshape(tensor.shape)

    def stack(self, tensors: Sequence[Tensor]) -> Array:
        """Tensors of one shape and type, along a new first axis. Floats of 16 bits are widened to 32."""
        dtype = tensors[0].dtype
        array = np.empty((len(tensors), *tensors[0].shape), STORED_AS[dtype])
        for tensor, row in zip(tensors, array.reshape(len(tensors), -1), strict=True):
            if os.preadv(self._descriptor, [row.data], tensor.start) < row.nbytes:
                raise self._cut_short(tensor)
        if dtype == "BF16":
            array = np.left_shift(array, 16, dtype=np.uint32).view(np.float32)
        return widen(array) if dtype == "F16" else array

    def chunks(self, tensor: Tensor) -> Iterator[bytes]:
        for start in range(tensor.start, tensor.stop, CHUNK_BYTES):
            count = min(CHUNK_BYTES, tensor.stop - start)
            if len(chunk := os.pread(self._descriptor, count, start)) < count:
                raise self._cut_short(tensor)
            yield chunk

    def check_unchanged(self) -> None:
        now = os.fstat(self._descriptor)
        if (now.st_size, now.st_mtime_ns) != (self._opened.st_size, self._opened.st_mtime_ns):
            raise AdapterError(f"{self._name} changed while it was being read. Load it once it is saved")

    def _describe(self, key: str, entry: Any, data: int) -> Tensor:
        try:
            dtype, shape, (start, stop) = str(entry["dtype"]), tuple(entry["shape"]), entry["data_offsets"]
        except (KeyError, TypeError, ValueError):
            pass
        else:
            numbers = (*shape, start, stop)
            whole = set(map(type, numbers)) == {int} and min(numbers) >= 0
            stored = STORED_AS.get(dtype)
            if whole and (not stored or stop - start == math.prod(shape) * int(stored[-1])):
                return Tensor(key, dtype, shape, data + start, data + stop)
        raise AdapterError(f"{self._name} is damaged: its entry for {key!r} is not valid. {AGAIN}")

    def _cut_short(self, tensor: Tensor) -> AdapterError:
        return AdapterError(f"{self._name} is cut short: it ends within {tensor.key!r}. {AGAIN}")
