"""Describes a built module as plain data that is the same in every process, for the export's cache key."""

from __future__ import annotations

import enum
import functools
import hashlib
import inspect
import logging
from collections.abc import Hashable, Mapping
from contextlib import suppress
from pathlib import Path, PurePath
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np
import torch

from tensorsmith.compiler.export.state import identity
from tensorsmith.graph.tensors import CHUNK_ELEMENTS
from tensorsmith.hashing import hash_file, hash_json

MAX_DEPTH = 8
"""How far attributes of attributes are followed, from each module."""
INCIDENTAL = frozenset({"_name_or_path", "name_or_path", "_commit_hash", "_original_object_hash"})
"""Where transformers found a model, and a hash that differs in every process."""


class Fingerprint:
    """`folder` is left out of every path, so that moving the model changes nothing.

    `marks` stand for the tensors of those identities, which are then not read.
    """

    def __init__(self, folder: Path, marks: Mapping[Hashable, object]) -> None:
        self._marks = marks
        self._folders = (str(folder.resolve()), str(folder.absolute()))
        # Each object is kept beside its number, since the id of a freed one is used again.
        self._seen: dict[Hashable, tuple[int, object]] = {}

    def of(self, value: Any, depth: int = MAX_DEPTH) -> Any:
        if isinstance(value, str | PurePath):
            return str(value).replace(self._folders[0], ".").replace(self._folders[1], ".")
        if value is None or isinstance(value, int | float | complex | bytes | range | enum.Enum | np.generic):
            return repr(value)
        if isinstance(value, torch.dtype | torch.device | np.dtype | slice):
            return str(value)
        if isinstance(value, set | frozenset):
            return sorted(
                hash_json(Fingerprint(Path(self._folders[1]), self._marks).of(item, 2)) for item in value
            )
        if isinstance(value, tuple):
            return [self.of(item, depth) for item in value]
        is_dense = isinstance(value, torch.Tensor) and value.layout == torch.strided
        mark = identity(value) if is_dense else id(value)
        if mark in self._seen:
            return ["as", self._seen[mark][0]]
        self._seen[mark] = len(self._seen), value
        if is_dense and mark in self._marks:
            return self._marks[mark]
        return self._of_object(value, MAX_DEPTH if isinstance(value, torch.nn.Module) else depth - 1)

    def _of_object(self, value: Any, depth: int) -> Any:
        kind = type(value).__qualname__
        if isinstance(value, torch.Tensor):
            return hash_tensor(value)
        if isinstance(value, np.ndarray) and not value.dtype.hasobject:
            return [str(value.dtype), value.shape, hashlib.sha256(value.tobytes()).hexdigest()]
        if depth < 0 or isinstance(value, logging.Logger | ModuleType):
            return kind
        if isinstance(value, Mapping):
            return [[self.of(k, depth), self.of(v, depth)] for k, v in value.items() if k not in INCIDENTAL]
        if isinstance(value, list):
            return [self.of(item, depth) for item in value]
        if isinstance(value, type):
            return [value.__qualname__, _source_hash(value)]
        if isinstance(value, CodeType):
            return [value.co_code.hex(), value.co_names, self.of(value.co_consts, depth)]
        if isinstance(value, FunctionType):
            cells = []
            for cell in value.__closure__ or ():
                with suppress(ValueError):
                    cells.append(cell.cell_contents)
            return self.of((value.__code__, value.__defaults__, value.__kwdefaults__, *cells), depth)
        if isinstance(value, MethodType):
            return self.of((value.__func__, value.__self__), depth)
        if isinstance(value, functools.partial):
            return self.of((value.func, value.args, value.keywords), depth)
        if inspect.isroutine(value):
            return getattr(value, "__name__", kind)
        attributes = dict(getattr(value, "__dict__", {}))
        if isinstance(value, torch.nn.Module):
            # Hooks are filed under a counter that runs on through the process.
            attributes |= {
                n: list(v.values()) for n, v in attributes.items() if "_hooks" in n and isinstance(v, dict)
            }
            return self.of((*type(value).__mro__, dict(sorted(attributes.items()))), depth)
        return [kind, self.of(dict(sorted(attributes.items())), depth)]


def hash_tensor(tensor: torch.Tensor) -> str:
    digest = hashlib.sha256(f"{tensor.dtype} {list(tensor.shape)}".encode())
    rows = torch.atleast_1d(tensor.detach().to_dense())
    if rows.numel() and not rows.is_meta:
        for chunk in rows.split(max(1, CHUNK_ELEMENTS // rows[0].numel())):
            digest.update(
                chunk.clone(memory_format=torch.contiguous_format).view(-1).view(torch.uint8).numpy().data
            )
    return digest.hexdigest()


def _source_hash(kind: type) -> str | None:
    """Covers a class from an installed library too, which may be upgraded or patched."""
    try:
        return hash_file(Path(inspect.getfile(kind)))
    except (TypeError, OSError):
        return None
