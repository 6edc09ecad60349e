"""Makes an array of one input's JSON values or bytes. A value is never changed, beyond a float's rounding."""

from __future__ import annotations

import itertools
import math
import reprlib
import struct
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from tensorsmith.errors import InputError
from tensorsmith.signature import Array, TensorSpec

TYPES = {
    "bool": ("BOOL", "?"),
    "uint8": ("UINT8", "B"),
    "uint16": ("UINT16", "H"),
    "uint32": ("UINT32", "I"),
    "uint64": ("UINT64", "Q"),
    "int8": ("INT8", "b"),
    "int16": ("INT16", "h"),
    "int32": ("INT32", "i"),
    "int64": ("INT64", "q"),
    "float16": ("FP16", "e"),
    "float32": ("FP32", "f"),
    "float64": ("FP64", "d"),
}
"""For every type that an engine takes or gives: the protocol's name, and `struct`'s."""
JSON_KINDS: dict[str, set[type]] = {"b": {bool}, "f": {int, float}}
MOST_ELEMENTS = 1 << 40
MOST_EMPTY = 1 << 17
"""The other axes of a tensor with no elements, multiplied. They cost the client nothing, and the engine much."""


def datatype_of(spec: TensorSpec) -> str:
    return TYPES[spec.dtype][0]


@dataclass(frozen=True, slots=True)
class Layout:
    name: str
    datatype: str
    dtype: np.dtype[Any]
    shape: tuple[int, ...]
    count: int
    pack: Callable[..., bytes]
    """Refuses what does not fit the type, but takes true for 1, and anything for a BOOL."""

    def from_json(self, data: Any, *, careful: bool) -> Array:
        """Without `careful`, the caller knows that `data` holds no true or false."""
        if not careful and type(data) is list and self.datatype != "BOOL":
            try:
                return np.ndarray(self.shape, self.dtype, self.pack(*data))
            except (struct.error, OverflowError):
                pass
        values = self._flatten(data)
        kinds = JSON_KINDS.get(self.dtype.kind, {int})
        if set(map(type, values)) <= kinds:
            try:
                return np.ndarray(self.shape, self.dtype, self.pack(*values))
            except (struct.error, OverflowError):
                pass
        raise self._misfit(values, kinds)

    def from_bytes(self, raw: bytes) -> Array:
        if self.datatype == "BOOL" and raw.translate(None, b"\0\1"):
            raise InputError(f"input {self.name!r} has a byte other than 0 and 1. Expected BOOL")
        return np.ndarray(self.shape, self.dtype, raw)

    def _flatten(self, data: Any) -> list[Any]:
        if type(data) is not list:
            raise InputError(f"the data of input {self.name!r} is {reprlib.repr(data)}. Expected a list")
        if not data or type(data[0]) is not list:
            if len(data) != self.count:
                raise InputError(
                    f"input {self.name!r} has {len(data):,} values, and its shape {list(self.shape)} takes "
                    f"{self.count:,}. Correct one of them"
                )
            return data
        level = [data]
        for size in self.shape:
            if set(map(type, level)) - {list} or set(map(len, level)) - {size}:
                raise InputError(
                    f"the data of input {self.name!r} is not nested as its shape {list(self.shape)} says. Nest it "
                    "that way, or send it flat"
                )
            level = list(itertools.chain.from_iterable(level))
        return level

    def _misfit(self, values: list[Any], kinds: set[type]) -> InputError:
        code = TYPES[self.dtype.name][1]

        def fit(part: list[Any]) -> bool:
            try:
                return set(map(type, part)) <= kinds and bool(struct.pack(f"<{len(part)}{code}", *part))
            except (struct.error, OverflowError):
                return False

        # By blocks first, since this holds up the event loop.
        place = 0
        for step in (4096, 1):
            place = next(at for at in range(place, len(values), step) if not fit(values[at : at + step]))
        position = ", ".join(map(str, np.unravel_index(place, self.shape)))
        if self.dtype.kind in "iu":
            expected = f"whole numbers from {np.iinfo(self.dtype).min} to {np.iinfo(self.dtype).max}"
        elif self.dtype.kind == "f":
            expected = f"numbers within ±{float(np.finfo(self.dtype).max):.6g}"
        else:
            expected = "true or false"
        return InputError(
            f"input {self.name!r}: {self.name}[{position}] is {reprlib.repr(values[place])}, which is no "
            f"{self.datatype}. Expected {expected}"
        )


def layout_of(spec: TensorSpec, datatype: object, shape: tuple[Any, ...]) -> Layout:
    """The sizes of the axes are left to the engine, which knows how they bear on each other."""
    name, (wanted, code) = spec.name, TYPES[spec.dtype]
    if datatype != wanted:
        raise InputError(f"input {name!r} has the datatype {reprlib.repr(datatype)}. Expected {wanted}")
    shown = reprlib.repr(list(shape))
    if len(shape) != len(spec.shape) or not all(type(size) is int and size >= 0 for size in shape):
        raise InputError(f"input {name!r} has shape {shown}. Expected {spec.describe()}")
    count = math.prod(shape)
    if math.prod(filter(None, shape)) > (most := MOST_ELEMENTS if count else MOST_EMPTY):
        raise InputError(
            f"input {name!r} has shape {shown}, whose sizes other than 0 multiply to more than {most:,}. "
            f"Expected {spec.describe()}"
        )
    return Layout(name, wanted, np.dtype(spec.dtype), shape, count, struct.Struct(f"<{count}{code}").pack)
