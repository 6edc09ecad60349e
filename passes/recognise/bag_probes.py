"""Finds out which bag a region is, if any, by running it beside each meaning that it could have.

Exporters and their optimizers spell a bag in many ways, so no list of patterns would last. Probes could miss
what only a special id, length or value sets off, but code needs a constant to tell one. So every constant in
the region must be one that a bag has, and each of them is tried as an id.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from tensorsmith.dialect.embedding_bag import Pooling
from tensorsmith.passes.recognise.bag_parts import TO_THE_END, Parts
from tensorsmith.passes.recognise.bag_region import STAND_IN_ROWS, NotABag, Region
from tensorsmith.passes.recognise.constants import constant
from tensorsmith.passes.recognise.ids import may_wrap
from tensorsmith.signature import Array


@dataclass(frozen=True)
class Meaning:
    pooling: Pooling
    padding: int
    last_offset: bool


@dataclass(frozen=True)
class Probe:
    ids: Array
    weights: Array
    offsets: Array
    """Made up even for 2-D ids, where the region does not read them."""


class Prober:
    def __init__(self, model: ir.Model, parts: Parts, offsets: ir.Value | None) -> None:
        self._parts, self._offsets = parts, offsets
        self._fixed_offsets = constant(offsets)
        self._rows, self._dim = parts.table.shape
        inputs = [parts.ids, parts.weights, offsets if self._fixed_offsets is None else None]
        self._inputs = [value for value in inputs if value is not None]
        if any(
            value.graph is not model.graph or value.shape is None or value.dtype is None
            for value in self._inputs
        ):
            raise NotABag("its ids or weights are computed inside it, or have no known rank")
        self._region = Region(model, parts, self._inputs)
        self._random = np.random.default_rng(0)
        self._stand_in = 3 * self._random.standard_normal((STAND_IN_ROWS, self._dim), np.float32)
        sizes = self._explained()
        self._unexplained = {
            number for number in self._region.numbers - sizes if not TO_THE_END <= number < math.inf
        }
        whole = [int(n) for n in self._region.scalars if abs(n) <= self._rows and n == int(n)]
        self._special = sorted({number % self._rows for number in whole})
        self.wrong_when_empty = False
        """Whether the region gave NaN or infinity for an empty bag, where PyTorch gives zeros."""

    def identify(self) -> Meaning:
        if len({number % self._rows for number in self._unexplained}) > 1:
            raise NotABag(f"it has constants that a bag has not: {sorted(self._unexplained)[:4]}")
        paddings = [
            id
            for id in (-1, *self._special)
            if self._unexplained <= ({id, id - self._rows} if id >= 0 else set())
        ]
        poolings: tuple[Pooling, ...] = ("sum", "mean", "max") if self._parts.weights is None else ("sum",)
        for last_offset in (False, True) if self._offsets is not None else (False,):
            meanings = [Meaning(pooling, id, last_offset) for id in paddings for pooling in poolings]
            self.wrong_when_empty = False
            for probe in self._probes(last_offset):
                meanings = self._agreeing(meanings, probe)
            for padding in {meaning.padding for meaning in meanings} - {-1}:
                for probe in itertools.islice(self._probes(last_offset), 1, 2):
                    only_padding = Probe(np.full_like(probe.ids, padding), probe.weights, probe.offsets)
                    meanings = self._agreeing(meanings, only_padding)
            if meanings and self._is_valid(last_offset):
                return meanings[0]
        raise NotABag("its results are not a bag's sum, mean or maximum")

    def _explained(self) -> set[float]:
        """The constants that an export of a bag with these shapes may hold, but for its padding id."""
        numbers = {-1, 0, 1, 2, self._rows, self._dim}
        for value in (*self._inputs, self._offsets):
            fixed = [size for size in (value and value.shape) or () if isinstance(size, int)]
            numbers |= {*fixed, *(size - less for size in fixed for less in (1, 2)), math.prod(fixed)}
        if self._fixed_offsets is not None:
            numbers |= set(self._fixed_offsets.tolist())
        elif self._offsets is None and (shape := self._parts.ids.shape) is not None and shape.is_static():
            numbers |= set(range(0, math.prod(shape.numpy()), shape.numpy()[1] or 1))
        return set(numbers)

    def _is_valid(self, last_offset: bool) -> bool:
        """Whether offsets that are constants are ones that the dialect takes."""
        if (offsets := self._fixed_offsets) is None:
            return True
        shape = self._parts.ids.shape
        count = math.prod(shape.numpy()) if shape is not None and shape.is_static() else None
        in_order = offsets[0] == 0 and bool((np.diff(offsets) >= 0).all())
        return in_order and (offsets[-1] == count if last_offset else count is None or offsets[-1] <= count)

    def _probes(self, last_offset: bool) -> Iterator[Probe]:
        # One bag is longer than a row is wide, in case that constant also limits the bag.
        for bags, length, layout in (
            (3, self._dim + 5, "long"),
            (7, 4, "gaps"),
            (1, 3, "even"),
            (19, 2, "even"),
        ):
            if self._offsets is not None:
                least = 0 if self._fixed_offsets is None else int(self._fixed_offsets.max(initial=0))
                length = least + length + 2 * bags
            *leading, last = self._parts.ids.shape or [1]
            shape = [_size(size, bags if axis == 0 else 2) for axis, size in enumerate(leading)] + [
                _size(last, length)
            ]
            ids = self._random.integers(0, self._rows, shape)
            if self._special:
                ids = np.where(
                    self._random.random(shape) < 0.4, self._random.choice(self._special, shape), ids
                )
            if may_wrap(self._parts.ids):
                ids -= self._rows * (self._random.random(shape) < 0.3)
            weights = self._random.standard_normal(shape, np.float32)
            yield Probe(ids, weights, self._cut(ids, bags, layout, last_offset))

    def _cut(self, ids: Array, bags: int, layout: str, last_offset: bool) -> Array:
        if self._offsets is None or self._offsets.shape is None:
            return np.arange(len(ids)) * int(ids.shape[-1])
        if self._fixed_offsets is not None:
            return self._fixed_offsets
        bags = _size(self._offsets.shape[0], bags + last_offset) - last_offset
        if layout == "long":
            bounds = np.minimum(np.arange(bags + 1), ids.size)
        elif layout == "gaps":
            inner = np.sort(self._random.integers(0, ids.size + 1, bags + 1))
            bounds = np.repeat(inner[::2], 2)[: bags + 1]
            bounds[-2:], bounds[: min(2, bags)] = ids.size, 0
        else:
            bounds = np.linspace(0, ids.size, bags + 1).astype(np.int64)
        bounds[-1] = ids.size
        return bounds if last_offset else bounds[:-1]

    def _agreeing(self, meanings: list[Meaning], probe: Probe) -> list[Meaning]:
        if not meanings:
            return []
        given = (
            (self._parts.ids, probe.ids),
            (self._parts.weights, probe.weights),
            (self._offsets, probe.offsets),
        )
        arrays = {value: _as_declared(array, value) for value, array in given if value is not None}
        found = self._region.run(self._stand_in, arrays)
        bounds = probe.offsets if meanings[0].last_offset else np.append(probe.offsets, probe.ids.size)
        if found.shape != (len(bounds) - 1, self._dim) or found.dtype != np.float32:
            return []
        undefined = (np.diff(bounds) == 0)[:, None] & ~(np.abs(found) < np.finfo(np.float32).max)
        self.wrong_when_empty |= bool(undefined.any())
        found = np.where(undefined, 0, found)
        return [
            each
            for each in meanings
            if np.allclose(found, self._pool(each, probe, bounds), rtol=1e-4, atol=1e-3)
        ]

    def _pool(self, meaning: Meaning, probe: Probe, bounds: Array) -> Array:
        ids = probe.ids.reshape(-1) % self._rows
        rows = self._stand_in[ids % STAND_IN_ROWS]
        if self._parts.weights is not None:
            rows *= probe.weights.reshape(-1, 1)
        pooled = np.zeros((len(bounds) - 1, self._dim), np.float32)
        for bag, (start, end) in enumerate(itertools.pairwise(bounds)):
            if len(kept := rows[start:end][ids[start:end] != meaning.padding]):
                pooled[bag] = getattr(kept, meaning.pooling)(axis=0)
        return pooled


def _size(declared: int | ir.SymbolicDim, otherwise: int) -> int:
    return declared if isinstance(declared, int) else otherwise


def _as_declared(array: Array, value: ir.Value) -> Array:
    """Weights may be flat, or a column, where the ids are not."""
    axes = value.shape or ()
    shape = [*array.shape] if len(axes) == array.ndim else [_size(size, -1) for size in axes]
    try:
        return array.reshape(list(map(_size, axes, shape))).astype((value.dtype or ir.DataType.FLOAT).numpy())
    except ValueError:
        raise NotABag("it has not one weight for each id") from None
