"""Weights that are never whole in memory: each is a function from a range of rows to an array."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import numpy as np
import onnx_ir as ir

from tensorsmith.errors import ModelError
from tensorsmith.signature import Array

CHUNK_ELEMENTS = 1 << 21


class RowTensor(ir.LazyTensor):
    """A tensor of at least one dimension whose rows `start:stop` are computed when they are asked for."""

    def __init__(
        self,
        rows: Callable[[int, int], Array],
        dtype: ir.DataType,
        shape: Sequence[int],
        *,
        cost: int | None = None,
    ) -> None:
        """`cost` is the number of elements that computing one row touches, where that exceeds the row."""
        super().__init__(lambda: ir.Tensor(rows(0, shape[0]), dtype), dtype, ir.Shape(shape), cache=False)
        self.rows = rows
        self.cost = cost or math.prod(shape[1:])


class FileTensor(RowTensor):
    """A tensor stored at `offset` in a file. It is read and not mapped, so that none of it stays resident."""

    def __init__(self, path: Path, offset: int, dtype: ir.DataType, shape: Sequence[int]) -> None:
        width = math.prod(shape[1:])

        def rows(start: int, stop: int) -> Array:
            count = (stop - start) * width
            at = offset + start * width * dtype.bitwidth // 8
            data = np.fromfile(path, dtype.numpy(), count, offset=at)
            if data.size != count:
                raise ModelError(
                    f"{path} was cut short while it was being read. Restore it and compile again"
                )
            return data.reshape(stop - start, *shape[1:])

        super().__init__(rows, dtype, shape)
        self.path = path
        self.offset = offset


def dims(tensor: ir.TensorProtocol) -> tuple[int, ...]:
    return tuple(tensor.shape.numpy())


def read_rows(tensor: ir.TensorProtocol, start: int, stop: int) -> Array:
    return tensor.rows(start, stop) if isinstance(tensor, RowTensor) else tensor.numpy()[start:stop]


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
    """`function` applied to any run of `tensor`'s rows, giving as many rows of `row_shape`."""
    count, *source_row = dims(tensor)
    row = source_row if row_shape is None else row_shape
    return RowTensor(
        lambda start, stop: function(read_rows(tensor, start, stop)),
        dtype,
        (count, *row),
        cost=max(math.prod(source_row), math.prod(row)),
    )


def cast(tensor: ir.TensorProtocol, dtype: ir.DataType) -> RowTensor:
    return map_rows(tensor, lambda rows: rows.astype(dtype.numpy()), dtype)


def slice_rows(tensor: ir.TensorProtocol, first: int, end: int) -> RowTensor:
    return RowTensor(
        lambda start, stop: read_rows(tensor, first + start, first + stop),
        tensor.dtype,
        (end - first, *dims(tensor)[1:]),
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
