"""Answers a module's lookups from its tables' files, so that the tensors which stand for them are never touched."""

from __future__ import annotations

import hashlib
from collections.abc import Hashable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx_ir as ir
import torch
from torch.overrides import TorchFunctionMode

from tensorsmith.compiler.export.lookups import indexing_arguments, lookup_arguments
from tensorsmith.compiler.export.state import ModuleTensor, all_tensors, identity, registered, type_name
from tensorsmith.compiler.export.tables.backing import Backing, hollow
from tensorsmith.compiler.out_of_core import large
from tensorsmith.graph.tensors import FileTensor, RowTensor, Watched, cast, chunks, dims, take_rows

DESCRIPTIONS = frozenset(
    {"size", "dim", "numel", "stride", "storage_offset", "untyped_storage", "element_size", "requires_grad_"}
    | {"is_floating_point", "is_complex", "is_contiguous", "__len__", "__hash__", "get_device"}
    | {"new_zeros", "new_ones", "new_empty", "new_full", "new_tensor", "_has_compatible_shallow_copy_type"}
)
"""The calls that read no value."""
ALIASES = frozenset({"__get__", "detach", "float", "cpu", "contiguous"})
"""Nor do these, on a contiguous float32 tensor. Any view that they give is watched like the tensor itself."""


@dataclass
class _Table:
    name: str
    tensor: torch.Tensor
    """As the module has it, in float32. It is hollow if the file has another type."""
    file: FileTensor

    @property
    def rows(self) -> RowTensor:
        return self.file if self.file.dtype == ir.DataType.FLOAT else cast(self.file, ir.DataType.FLOAT)


class StoredTables(TorchFunctionMode):
    """Every large matrix starts as a table. Any use but a lookup makes it an ordinary tensor again."""

    def __init__(self) -> None:
        super().__init__()
        self._tables: dict[Hashable, _Table] = {}
        self._rows: dict[str, RowTensor] = {}
        """Of all that ever were tables."""
        self._embedded: dict[str, int] = {}
        """The sizes of the matrices that are known to be tables."""
        self._whole: dict[str, str] = {}
        """The call that used each whole."""

    def adopt(self, module: torch.nn.Module, backings: Sequence[Backing]) -> set[str]:
        """Returns the names of the other float types that tables had."""
        found = {
            identity(tensor): _Table(name, tensor.detach(), file)
            for name, tensor in reversed(registered(module).items() if backings else {}.items())
            for backing in backings
            if not torch.nn.parameter.is_lazy(tensor) and (file := backing.locate(tensor))
        }
        kinds = torch.nn.Embedding | torch.nn.EmbeddingBag
        owned = {
            identity(x) for each in module.modules() if isinstance(each, kinds) for x in each.parameters()
        }
        types = set()
        for key in large({key: 4 * table.file.size for key, table in found.items()}):
            table = found[key]
            if table.tensor.dtype != torch.float32:
                types.add(type_name(table.tensor.dtype))
                wide = hollow(table.tensor.shape)
                for tensor in all_tensors(module):
                    if tensor.layout == torch.strided and identity(tensor) == key:
                        tensor.data = wide
                table.tensor = wide
            if key in owned:
                self._embedded[table.name] = table.tensor.nbytes
            self._tables[identity(table.tensor)], self._rows[table.name] = table, table.rows
        return types

    def settle(self) -> list[str]:
        """After the module has run, lets go of what is no table. Returns notes."""
        sizes = {key: self._embedded.get(table.name, 0) for key, table in self._tables.items()}
        for key in self._tables.keys() - large(sizes):
            self._release(key)
        return [
            f"{name} was held in memory whole, since `{self._whole[name]}` reads it other than by a lookup."
            for name in large(self._embedded)
            if name in self._whole
        ]

    @property
    def any(self) -> bool:
        return bool(self._tables)

    def watching(self) -> AbstractContextManager[object]:
        """What must be in place whenever the module's tensors may be read, but for tracing."""
        return self if self.any else nullcontext()

    def leave_out(self, model: ir.Model) -> dict[str, str]:
        """Empties the weights of a traced graph that are tables, and returns the table that each one is."""
        left_out = {}
        for name, value in model.graph.initializers.items():
            if isinstance(tensor := value.const_value, ModuleTensor) and tensor.identity in self._tables:
                left_out[name] = self._tables[tensor.identity].name
                value.const_value = ir.Tensor(np.empty((0, 0), np.float32))
        return left_out

    def put_back(self, model: ir.Model, left_out: Mapping[str, str]) -> None:
        for name, table in left_out.items():
            value = model.graph.initializers[name]
            value.const_value = self._rows[table]
            value.shape = ir.Shape(dims(self._rows[table]))

    def marks(self) -> dict[Hashable, object]:
        """What stands for each table's values in a fingerprint."""
        return {key: _mark(table.file) for key, table in self._tables.items()}

    def __torch_function__(self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        name = getattr(func, "__name__", "")
        if name not in DESCRIPTIONS and name not in ALIASES and (used := self._among((args, kwargs))):
            if (rows := self._answer(func, name, args, kwargs)) is not None:
                return rows
            for key in () if _changes_nothing(func, name, args, kwargs) else used:
                self._whole[self._tables[key].name] = name.strip("_")
                self._release(key)
        return func(*args, **kwargs)

    def _among(self, arguments: Any) -> set[Hashable]:
        """The tables that any tensor in `arguments` overlaps."""
        return {
            key
            for tensor in _tensors_in(arguments)
            if type(tensor) in (torch.Tensor, torch.nn.Parameter) and tensor.layout == torch.strided
            for address in [tensor.data_ptr()]
            for key, table in self._tables.items()
            if 0 <= address - table.tensor.data_ptr() < table.tensor.nbytes
        }

    def _answer(self, func: Any, name: str, args: Sequence[Any], kwargs: Any) -> torch.Tensor | None:
        """PyTorch's own function, on a table of only the rows that it will read. None if this is no lookup."""
        wraps = False
        if (call := lookup_arguments(func, args, kwargs)) is not None:
            weight, ids = call["weight"], call["input"]
        elif name == "embedding" and len(args) >= 2:
            weight, ids = args[:2]
        elif indexing := indexing_arguments(func, args, kwargs):
            weight, ids, wraps = indexing
        else:
            return None
        table = self._tables.get(identity(weight))
        if table is None or not isinstance(ids, torch.Tensor) or ids.dtype not in (torch.int32, torch.int64):
            return None
        self._embedded[table.name] = weight.nbytes
        count, asked = len(weight), ids.numpy().astype(np.int64)
        lowest = -count if wraps else 0
        if (bad := asked[(asked < lowest) | (asked >= count)]).size:
            raise IndexError(f"index {bad[0]} is out of range for {table.name}, which has {count} rows")
        padding = call and call["padding_idx"]
        distinct, places = np.unique(np.append(asked, padding or 0) % count, return_inverse=True)
        rows = torch.from_numpy(take_rows(table.rows, distinct))
        own = torch.from_numpy(places[:-1].reshape(asked.shape)).to(ids.dtype)
        if call is None:
            return torch.embedding(rows, own)
        call |= {"weight": rows, "input": own, "padding_idx": None if padding is None else int(places[-1])}
        result: torch.Tensor = func(**call)
        return result

    def _release(self, key: Hashable) -> None:
        table = self._tables.pop(key)
        if table.file.dtype != ir.DataType.FLOAT:
            values, start = table.tensor.numpy(), 0
            for chunk in chunks(table.file):
                values[start : start + len(chunk)] = chunk
                start += len(chunk)


def _changes_nothing(func: Any, name: str, args: Sequence[Any], kwargs: Any) -> bool:
    """`table.to(device)`, `x.to(table)` and `table.data = table`, as `Module.to` and much other code has them."""
    if name == "__set__":
        return not isinstance(args[1], torch.Tensor) or identity(args[0]) == identity(args[1])
    if name not in ("to", "type_as"):
        return False
    probe = torch.empty(0, dtype=args[0].dtype)
    return func(probe, *args[1:], **kwargs) is probe


def _tensors_in(value: Any) -> Iterator[torch.Tensor]:
    if isinstance(value, torch.Tensor):
        yield value
    elif isinstance(value, dict | list | tuple):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _tensors_in(item)


def _mark(file: FileTensor) -> str:
    """A weights file's own hash is part of the key already, so only a scratch file is read."""
    digest = hashlib.sha256(f"{file.dtype} {file.shape} {file.offset}".encode())
    for chunk in () if isinstance(file.owner, Watched) else chunks(file):
        digest.update(chunk.view(np.uint8).data)
    return digest.hexdigest()
