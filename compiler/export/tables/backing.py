"""Memory for tensors that costs nothing until it is touched: a weights file, a scratch file, or no file at all."""

from __future__ import annotations

import math
import mmap
import os
import sys
import tempfile
import weakref
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from unittest.mock import patch

import onnx_ir as ir
import torch

from tensorsmith.compiler.cache import FOLDER_VARIABLE, cache_folder
from tensorsmith.errors import RunError
from tensorsmith.graph.tensors import FileTensor, Watched
from tensorsmith.units import format_bytes

FLOATS = {
    torch.float32: ir.DataType.FLOAT,
    torch.float16: ir.DataType.FLOAT16,
    torch.bfloat16: ir.DataType.BFLOAT16,
    torch.float64: ir.DataType.DOUBLE,
}
UNRESERVED = mmap.MAP_PRIVATE | getattr(mmap, "MAP_NORESERVE", 0x4000 if sys.platform == "linux" else 0)
"""Linux refuses a writable private mapping that is larger than memory, unless it reserves nothing."""


@dataclass(frozen=True)
class Backing:
    """A whole file, mapped."""

    path: Path
    pages: mmap.mmap
    address: int
    owner: object
    """What a `FileTensor` of this file holds on to."""

    def locate(self, tensor: torch.Tensor) -> FileTensor | None:
        """The same matrix, read without the mapping, if it lies in this file row by row."""
        if tensor.layout != torch.strided or tensor.dim() != 2 or tensor.dtype not in FLOATS:
            return None
        offset = tensor.data_ptr() - self.address
        if not tensor.is_contiguous() or not 0 <= offset <= len(self.pages) - tensor.nbytes:
            return None
        return FileTensor(self.path, offset, FLOATS[tensor.dtype], tuple(tensor.shape), self.owner)


@contextmanager
def mapping(path: Path) -> Iterator[list[Backing]]:
    """Gives `torch.load` and safetensors our own mapping of `path`, whose address tells where each tensor lies."""
    made: list[Backing] = []

    def from_file(filename: str, shared: bool = False, nbytes: int = 0) -> torch.UntypedStorage:
        with path.open("rb") as file:
            pages = mmap.mmap(file.fileno(), 0, UNRESERVED)
        whole = torch.frombuffer(pages, dtype=torch.uint8)
        made.append(Backing(path, pages, whole.data_ptr(), Watched(path)))
        return whole.untyped_storage()

    with patch.object(torch.UntypedStorage, "from_file", from_file):
        yield made


class _Nameless:
    """A file that is gone once nothing refers to it, however the process ends."""

    def __init__(self) -> None:
        cache_folder().mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryFile(dir=cache_folder()) as file:
            self.descriptor = os.dup(file.fileno())
        weakref.finalize(self, os.close, self.descriptor)


def in_scratch(shape: Sequence[int], dtype: torch.dtype) -> tuple[torch.Tensor, Backing]:
    """Zeros. What is written to them goes to the file, so their pages can be dropped at any moment."""
    size = math.prod(shape) * dtype.itemsize
    try:
        file = _Nameless()
        # A write through a mapping to a full disk would kill the process.
        if sys.platform == "linux":
            os.posix_fallocate(file.descriptor, 0, size)
        os.ftruncate(file.descriptor, size)
    except OSError as error:
        raise RunError(
            f"cannot keep a tensor of {format_bytes(size)} that the model builds in {cache_folder()}: "
            f"{error.strerror}. Set {FOLDER_VARIABLE} to a folder that you can write to and that has room"
        ) from error
    pages = mmap.mmap(file.descriptor, size)
    tensor = _over(pages, shape, dtype)
    return tensor, Backing(Path(f"/dev/fd/{file.descriptor}"), pages, tensor.data_ptr(), file)


def hollow(shape: Sequence[int]) -> torch.Tensor:
    """Zeros in float32."""
    return _over(mmap.mmap(-1, 4 * math.prod(shape), UNRESERVED), shape, torch.float32)


def _over(pages: mmap.mmap, shape: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
    flat, (rows, columns) = torch.frombuffer(pages, dtype=dtype), shape
    return flat.set_(flat.untyped_storage(), 0, (rows, columns), (columns, 1))
