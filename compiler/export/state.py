"""A module's tensors: which are tied, which are outside its state dict, and their rows as NumPy arrays."""

from __future__ import annotations

from collections.abc import Hashable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import onnx_ir as ir
import torch
from torch.nn.modules.lazy import LazyModuleMixin

from tensorsmith.compiler.export.calling import OTHER_FLOATS
from tensorsmith.graph.tensors import RowTensor
from tensorsmith.signature import Array


def identity(tensor: torch.Tensor) -> Hashable:
    """Equal for tensors that are the same view of the same memory, also on the meta device."""
    return (
        tensor.untyped_storage()._cdata,
        tensor.storage_offset(),
        tensor.shape,
        tensor.stride(),
        tensor.dtype,
    )


def registered(module: torch.nn.Module) -> dict[str, torch.Tensor]:
    """Parameters and buffers, under every name that they have."""
    return {
        **dict(module.named_parameters(remove_duplicate=False)),
        **dict(module.named_buffers(remove_duplicate=False)),
    }


def tied_names(tensors: Mapping[str, torch.Tensor]) -> dict[Hashable, list[str]]:
    groups: dict[Hashable, list[str]] = {}
    for name, tensor in tensors.items():
        groups.setdefault(identity(tensor), []).append(name)
    return groups


def all_tensors(module: torch.nn.Module) -> Iterator[torch.Tensor]:
    """Parameters, buffers, and tensors in plain attributes."""

    def within(value: Any, depth: int) -> Iterator[torch.Tensor]:
        if isinstance(value, torch.Tensor):
            yield value
        elif depth and isinstance(value, dict | list | tuple):
            for item in value.values() if isinstance(value, dict) else value:
                yield from within(item, depth - 1)

    for child in module.modules():
        yield from within(vars(child), 4)


@contextmanager
def keeping_attributes(module: torch.nn.Module) -> Iterator[None]:
    """Undoes the body's assignments to numbers and tensors, such as a cache filled for one size of input."""
    holders = [
        each
        for child in module.modules()
        if not isinstance(child, LazyModuleMixin)
        for each in (vars(child), child._buffers)
    ]
    before = [dict(each) for each in holders]
    try:
        yield
    finally:
        for holder, old in zip(holders, before, strict=True):
            holder.update({k: v for k, v in old.items() if isinstance(holder.get(k), int | torch.Tensor)})


def make_float32(module: torch.nn.Module) -> set[str]:
    """Casts the other float types in place, keeping ties, and returns the names of the types found."""
    groups: dict[Hashable, list[torch.Tensor]] = {}
    for tensor in all_tensors(module):
        if tensor.dtype in OTHER_FLOATS:
            groups.setdefault(identity(tensor), []).append(tensor)
    found = {type_name(group[0].dtype) for group in groups.values()}
    for group in groups.values():
        widened = group[0].detach().float()
        for tensor in group:
            tensor.data = widened
    return found


def type_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


class ModuleTensor(RowTensor):
    """One of a module's own, which `identity` tells."""

    def __init__(self, tensor: torch.Tensor, dtype: ir.DataType) -> None:
        def rows(start: int, stop: int) -> Array:
            return tensor.detach()[start:stop].numpy(force=True)

        super().__init__(rows, dtype, tuple(tensor.shape))
        self.identity = identity(tensor)
