"""Decides where the large matrices that a model's constructor makes come to lie: nowhere, or in scratch files."""

from __future__ import annotations

import gc
import math
import mmap
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch.multiprocessing.reductions import StorageWeakRef
from torch.overrides import TorchFunctionMode

from tensorsmith.compiler.export.tables.backing import FLOATS, Backing, in_scratch
from tensorsmith.compiler.out_of_core.mappings import sweeping

SMALLEST_BYTES = 16 << 20

FACTORIES = (torch.empty, torch.zeros, torch.ones, torch.full, torch.rand, torch.randn, torch.normal)
LIKES = {
    torch.empty_like: torch.empty,
    torch.zeros_like: torch.zeros,
    torch.ones_like: torch.ones,
    torch.rand_like: torch.rand,
    torch.randn_like: torch.randn,
}
SCALINGS = ("mul", "div", "add", "sub")
COPIES = ("clone", "to", "float", "half", "bfloat16", "double")


def _planned(func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> torch.Tensor | None:
    """What the call would give, on the meta device, if it makes a large matrix from nothing."""
    if func not in FACTORIES or kwargs.get("out") is not None or any(map(torch.is_tensor, args)):
        return None
    if torch.device(kwargs.get("device") or torch.get_default_device()).type != "cpu":
        return None
    listed = [each for each in (*args, kwargs.get("size")) if isinstance(each, list | tuple)]
    shape = listed[0] if listed else args
    if len(shape) != 2 or not all(isinstance(size, int) and size > 0 for size in shape):
        return None
    whole = func is torch.full and not isinstance(kwargs.get("fill_value", args and args[-1]), float)
    dtype = kwargs.get("dtype") or (torch.int64 if whole else torch.get_default_dtype())
    if dtype not in FLOATS or math.prod(shape) * dtype.itemsize < SMALLEST_BYTES:
        return None
    return torch.empty(tuple(shape), dtype=dtype, device="meta")


class Unbuilt(TorchFunctionMode):
    """For a model whose values come from a weights file."""

    def __init__(self) -> None:
        super().__init__()
        self.drew = False
        """Whether a generator of the model's own was used, whose later numbers may now be others."""
        self._made: list[StorageWeakRef] = []

    def __torch_function__(self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        self.drew |= kwargs.get("generator") is not None
        if func == torch._C.TensorBase.data.__set__ and args[0].is_meta:  # type: ignore[attr-defined]
            return func(args[0], args[1].to("meta"))
        if (result := _planned(func, args, kwargs)) is None:
            result = func(*args, **kwargs)
        elif kwargs.get("requires_grad"):
            result.requires_grad_()
        if isinstance(result, torch.Tensor) and result.is_meta and not torch.nn.parameter.is_lazy(result):
            self._made.append(StorageWeakRef(result.untyped_storage()))
        return result

    def left_over(self) -> bool:
        """Whether a tensor without values is still held anywhere, such as in a closure."""
        if not all(each.expired() for each in self._made):
            gc.collect()
        return not all(each.expired() for each in self._made)


class OnDisk(TorchFunctionMode):
    """For a model whose initial values count. PyTorch's own kernels compute them, so they are the same."""

    def __init__(self) -> None:
        super().__init__()
        self._made: list[tuple[StorageWeakRef, Backing]] = []

    @contextmanager
    def building(self) -> Iterator[None]:
        with sweeping(self._release), self:
            yield

    def backings(self) -> list[Backing]:
        """Of the tensors that still exist. The others' files are let go."""
        self._made = [each for each in self._made if not each[0].expired()]
        return [backing for _, backing in self._made]

    def __torch_function__(self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func in LIKES and self._holds(args) and not kwargs:
            func, args, kwargs = LIKES[func], [args[0].shape], {"dtype": args[0].dtype}
        if (planned := _planned(func, args, kwargs)) is not None:
            own = {"generator", "size", "fill_value", "mean", "std"}
            result = func(*args, **{key: kwargs[key] for key in own & kwargs.keys()}, out=self._like(planned))
            return result.requires_grad_(kwargs.get("requires_grad", False))
        name = getattr(func, "__name__", "")
        if name in (*SCALINGS, *COPIES) and self._holds(args) and not args[0].requires_grad:
            source, *others = args
            if name in SCALINGS and not kwargs and all(isinstance(each, int | float) for each in others):
                return getattr(torch, name)(*args, out=self._like(source))
            corner = source[:1]
            sample = func(corner, *others, **kwargs) if name in COPIES else corner
            if sample is not corner and sample.dtype in FLOATS and sample.is_cpu:
                return self._like(source, sample.dtype).copy_(source)
        return func(*args, **kwargs)

    def _holds(self, args: Sequence[Any]) -> bool:
        if not args or type(args[0]) not in (torch.Tensor, torch.nn.Parameter):
            return False
        return any(each.locate(args[0]) for each in self.backings()) and args[0].nbytes >= SMALLEST_BYTES

    def _like(self, tensor: torch.Tensor, dtype: torch.dtype | None = None) -> torch.Tensor:
        self.backings()
        made, backing = in_scratch(tensor.shape, dtype or tensor.dtype)
        self._made.append((StorageWeakRef(made.untyped_storage()), backing))
        return made

    def _release(self) -> None:
        for _, backing in tuple(self._made):
            backing.pages.madvise(mmap.MADV_DONTNEED)
