"""Weights that are never whole in memory: each is a function from a range of rows to an array."""

from __future__ import annotations

import math
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import numpy as np
import onnx_ir as ir

from tensorsmith.errors import ModelError
from tensorsmith.signature import Array

CHUNK_ELEMENTS = 1 << 21
GAP_ELEMENTS = 1 << 14
"""Computing this many unwanted elements costs less than starting on another run of rows."""
GAP_BYTES = 4096
"""The same for reading a file."""


class RowTensor(ir.LazyTensor):
    """A tensor of at least one dimension whose rows `start:stop` are computed when they are asked for."""

    def __init__(
        self,
        rows: Callable[[int, int], Array],
        dtype: ir.DataType,
        shape: Sequence[int],
        *,
        cost: int | None = None,
        take: Callable[[Array], Array] | None = None,
    ) -> None:
        """`cost` is the number of elements that computing one row touches, where that exceeds the row.

        `take` gives the rows for a list of ids, where there is a faster way than by runs.
        """
        super().__init__(lambda: ir.Tensor(rows(0, shape[0]), dtype), dtype, ir.Shape(shape), cache=False)
        self.rows = rows
        self.cost = cost or math.prod(shape[1:])
        self.take = take


class Watched:
    """A source file that is read for as long as a compile runs, and so must stay as it was when it was hashed."""

    def __init__(self, path: Path) -> None:
        self._path, self._first = path, self._stamp(path.stat())

    def check(self, descriptor: int) -> None:
        if self._stamp(os.fstat(descriptor)) != self._first:
            raise ModelError(
                f"{self._path} changed while it was being read. Compile again once it is written"
            )

    @staticmethod
    def _stamp(status: os.stat_result) -> tuple[int, int, int]:
        return status.st_ino, status.st_size, status.st_mtime_ns


class FileTensor(RowTensor):
    """A tensor stored at `offset` in a file. It is read and not mapped, so that none of it stays resident."""

    def __init__(
        self, path: Path, offset: int, dtype: ir.DataType, shape: Sequence[int], owner: object = None
    ) -> None:
        """`owner` lives as long as the tensor does. If it is a `Watched`, it checks every read."""
        row_bytes = math.prod(shape[1:]) * dtype.bitwidth // 8

        def read(descriptor: int, start: int, stop: int) -> Array:
            data = np.empty((stop - start, *shape[1:]), dtype.numpy())
            left, end = data.reshape(-1).view(np.uint8).data, offset + stop * row_bytes
            while left:
                if not (count := os.preadv(descriptor, [left], end - len(left))):
                    raise ModelError(
                        f"{path} was cut short while it was being read. Restore it and compile again"
                    )
                left = left[count:]
            return data

        def rows(start: int, stop: int) -> Array:
            with _opened(path, owner) as descriptor:
                return read(descriptor, start, stop)

        def take(ids: Array) -> Array:
            with _opened(path, owner) as descriptor:
                if hasattr(os, "posix_fadvise"):
                    os.posix_fadvise(descriptor, 0, 0, os.POSIX_FADV_RANDOM)
                return _by_runs(partial(read, descriptor), dtype, shape, ids, GAP_BYTES * 8 // dtype.bitwidth)

        super().__init__(rows, dtype, shape, take=take)
        self.path = path
        self.offset = offset
        self.owner = owner


class WidenedTensor(RowTensor):
    """A `FileTensor` as float32, which is quicker to read again than to store."""


@contextmanager
def _opened(path: Path, owner: object) -> Iterator[int]:
    with path.open("rb", buffering=0) as file:
        yield file.fileno()
        if isinstance(owner, Watched):
            owner.check(file.fileno())


def dims(tensor: ir.TensorProtocol) -> tuple[int, ...]:
    return tuple(tensor.shape.numpy())


def read_rows(tensor: ir.TensorProtocol, start: int, stop: int) -> Array:
    return tensor.rows(start, stop) if isinstance(tensor, RowTensor) else tensor.numpy()[start:stop]


def take_rows(tensor: ir.TensorProtocol, ids: Array) -> Array:
    """Any rows, in any order."""
    if not isinstance(tensor, RowTensor):
        return np.asarray(tensor.numpy()[ids])
    if tensor.take and len(ids):
        return tensor.take(ids)
    return _by_runs(tensor.rows, tensor.dtype, dims(tensor), ids, GAP_ELEMENTS)


def _by_runs(
    read: Callable[[int, int], Array], dtype: ir.DataType, shape: Sequence[int], ids: Array, gap: int
) -> Array:
    """Rows within `gap` elements of one another share a read, which never exceeds a chunk."""
    width = max(1, math.prod(shape[1:]))
    taken = np.empty((len(ids), *shape[1:]), dtype.numpy())
    places = np.argsort(ids)
    ascending = ids[places].astype(np.int64)
    apart = ((np.diff(ascending) - 1) * width > gap) | (
        np.diff(ascending // max(1, CHUNK_ELEMENTS // width)) > 0
    )
    ends = [*(np.flatnonzero(apart) + 1).tolist(), len(ids)] if len(ids) else []
    for first, end in zip([0, *ends], ends, strict=False):
        low, high = int(ascending[first]), int(ascending[end - 1])
        run = read(low, high + 1)
        taken[first:end] = run if low == high else run[ascending[first:end] - low]
    taken[places] = taken.copy()
    return taken


def chunks(tensor: ir.TensorProtocol) -> Iterator[Array]:
    """All of `tensor`, in order, a few megabytes of whole rows at a time."""
    shape = dims(tensor)
    if not shape:
        yield tensor.numpy()
        return
    cost = tensor.cost if isinstance(tensor, RowTensor) else math.prod(shape[1:])
    step = max(1, CHUNK_ELEMENTS // max(1, cost))
    for start in range(0, shape[0], step):
        yield read_rows(tensor, start, min(start + step, shape[0]))


def map_rows(
    tensor: ir.TensorProtocol,
    function: Callable[[Array], Array],
    dtype: ir.DataType,
    row_shape: Sequence[int] | None = None,
) -> RowTensor:
    """`function` applied to any of `tensor`'s rows, giving as many rows of `row_shape`."""
    count, *source_row = dims(tensor)
    row = source_row if row_shape is None else row_shape
    return RowTensor(
        lambda start, stop: function(read_rows(tensor, start, stop)),
        dtype,
        (count, *row),
        cost=max(math.prod(source_row), math.prod(row)),
        take=lambda ids: function(take_rows(tensor, ids)),
    )


def cast(tensor: ir.TensorProtocol, dtype: ir.DataType) -> RowTensor:
    mapped = map_rows(tensor, lambda rows: rows.astype(dtype.numpy()), dtype)
    if isinstance(tensor, FileTensor) and dtype == ir.DataType.FLOAT:
        return WidenedTensor(mapped.rows, dtype, dims(tensor), take=mapped.take)
    return mapped


def slice_rows(tensor: ir.TensorProtocol, first: int, end: int) -> RowTensor:
    return RowTensor(
        lambda start, stop: read_rows(tensor, first + start, first + stop),
        tensor.dtype,
        (end - first, *dims(tensor)[1:]),
        take=lambda ids: take_rows(tensor, first + ids.astype(np.int64)),
    )


def concatenate_rows(tensors: Sequence[ir.TensorProtocol]) -> RowTensor:
    bounds = np.cumsum([0] + [dims(tensor)[0] for tensor in tensors]).tolist()

    def rows(start: int, stop: int) -> Array:
        return np.concatenate(
            [
                read_rows(tensor, min(max(start, low), high) - low, min(max(stop, low), high) - low)
                for tensor, low, high in zip(tensors, bounds, bounds[1:], strict=False)
            ]
        )

    return RowTensor(rows, tensors[0].dtype, (bounds[-1], *dims(tensors[0])[1:]))


def transpose(tensor: ir.TensorProtocol) -> RowTensor:
    """The transpose of a matrix."""
    height, width = dims(tensor)

    def rows(start: int, stop: int) -> Array:
        if isinstance(tensor, FileTensor) and tensor.size:
            return _file_columns(tensor, start, stop)
        parts = [chunk[:, start:stop].T.copy() for chunk in chunks(tensor)]
        return np.concatenate(parts, axis=1) if parts else np.empty((stop - start, 0), tensor.dtype.numpy())

    # Every run of columns visits all of the source, so the runs are made long.
    return RowTensor(rows, tensor.dtype, (width, height), cost=max(1, height // 8))


def _file_columns(tensor: FileTensor, start: int, stop: int) -> Array:
    """Maps one band of rows at a time, so that only the pages that hold these columns are read."""
    height, width = dims(tensor)
    dtype = tensor.dtype.numpy()
    columns = np.empty((stop - start, height), dtype)
    step = max(1, 8 * CHUNK_ELEMENTS // width)
    for top in range(0, height, step):
        count = min(step, height - top)
        band = np.memmap(
            tensor.path, dtype, "r", tensor.offset + top * width * dtype.itemsize, (count, width)
        )
        columns[:, top : top + count] = band[:, start:stop].T
    return columns
