"""Joins requests into one batch and parts its answer, only in ways that cannot change an answer."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from functools import lru_cache

import numpy as np

from tensorsmith.errors import InputError, TensorsmithError
from tensorsmith.signature import Array, Batch, Signature, TensorSpec

MOST_LAYOUTS = 4096
BASE_MODEL = ""
"""As a request's adapter: none, even where a router would choose one."""

Choice = str | list[str | None] | None
Run = Callable[[Batch, Choice], Batch]
"""`Engine.run`."""


@dataclass(slots=True, eq=False)
class Request:
    batch: Batch
    adapter: str | None
    rows: int
    sizes: tuple[int, ...]
    """Along each axis that grows when requests are joined."""
    kind: Hashable | None
    """Requests of one kind can be joined. None runs alone."""


class Joiner:
    """Nothing is padded, so requests join only if they agree on every other axis, and on inputs that rows share."""

    def __init__(self, signature: Signature, *, routed: bool = False, most_rows: int | None = None) -> None:
        """In a `routed` engine, no adapter means the router's choice, which cannot be mixed with named ones."""
        self._signature = signature
        self._routed = routed
        self._inputs = inputs = signature.inputs
        name = signature.batch_name()
        self._divisible = (
            signature.independent_rows
            and name is not None
            and all(spec.batch_axis is not None for spec in signature.outputs)
        )
        self._bags = {spec.offsets: spec.name for spec in inputs if spec.offsets}
        self._shared = [spec.name for spec in inputs if spec.batch_axis is None and not spec.offsets]
        self._limits: list[int] = []
        if self._divisible and name:
            extra = any(spec.last_offset for spec in inputs)
            self._limits = [self._most(name) - extra, *map(self._most_ids, self._bags)]
            # Even parts of more rows than this are never below the axis's lowest size.
            least = 2 * signature.axes[name].lowest - 1 if name in signature.axes else 1
            self._limits[0] = max(1, min(self._limits[0], max(least, most_rows or self._limits[0])))
        self._measure = lru_cache(MOST_LAYOUTS)(self._measure_layout)

    def admit(self, inputs: Batch, adapter: str | None = None) -> Request:
        """Checks names, types and shapes. The engine checks ids, which is cheaper for a whole batch."""
        try:
            arrays = [inputs[spec.name] for spec in self._inputs]
            layout = tuple([(array.dtype, array.shape) for array in arrays])
            measured = self._measure(layout) if len(inputs) == len(arrays) else None
        except KeyError:
            measured = None
        if measured is None:
            return self.admit(self._signature.conform(inputs), adapter)
        rows, sizes, kind = measured
        if kind is not None and (self._shared or self._routed):
            kind = kind, self._routed and adapter is None, *(inputs[name].tobytes() for name in self._shared)
        return Request(inputs, adapter, rows, sizes, kind)

    def take(self, waiting: Sequence[Request]) -> list[int]:
        """The places of the first request and of the others that fit in one batch with it."""
        first = waiting[0]
        if first.kind is None or len(waiting) == 1:
            return [0]
        places = [place for place, each in enumerate(waiting) if each.kind == first.kind]
        totals = np.cumsum([waiting[place].sizes for place in places], axis=0)
        return places[: max(1, int((totals <= self._limits).all(axis=1).sum()))]

    def run(self, run: Run, requests: Sequence[Request]) -> list[Batch | TensorsmithError]:
        """Each one's outputs, or the error that it would meet alone. They come from one `take`."""
        try:
            if len(requests) == 1:
                return [self._run_alone(run, requests[0])]
            outputs = run(self._join(requests), _adapters(requests))
        except TensorsmithError as error:
            if len(requests) == 1:
                return [error]
            middle = len(requests) // 2
            return self.run(run, requests[:middle]) + self.run(run, requests[middle:])
        return [*self._part(outputs, requests)]

    def _run_alone(self, run: Run, request: Request) -> Batch:
        """More rows than the recipe's `max` are run in parts, which bounds the memory that a request can take."""
        signature = self._signature
        if request.kind is None or request.rows <= (step := self._limits[0]):
            return run(request.batch, choice_of(request.adapter, request.rows))
        whole, rows = signature.conform(request.batch), np.arange(request.rows)
        parts = [
            run(signature.take_rows(whole, part), choice_of(request.adapter, len(part)))
            for part in np.array_split(rows, -(-request.rows // step))
        ]
        return {
            spec.name: np.concatenate([part[spec.name] for part in parts], spec.batch_axis)
            for spec in signature.outputs
        }

    def _measure_layout(
        self, layout: tuple[tuple[np.dtype[np.generic], tuple[int, ...]], ...]
    ) -> tuple[int, tuple[int, ...], Hashable | None] | None:
        """None where the types must be converted first."""
        if any(dtype != spec.dtype for spec, (dtype, _) in zip(self._inputs, layout, strict=True)):
            return None
        blank = {
            spec.name: np.broadcast_to(np.zeros((), dtype), shape)
            for spec, (dtype, shape) in zip(self._inputs, layout, strict=True)
        }
        self._signature.check_shapes(blank)
        rows = self._signature.count_rows(blank)
        fixed: list[tuple[int, ...]] = []
        regular = self._divisible and rows > 0
        for spec in self._inputs:
            shape = blank[spec.name].shape
            if spec.offsets:
                regular &= shape[:1] == blank[self._bags[spec.offsets]].shape[:1]
                shape = shape[1:]
            elif (axis := spec.batch_axis) is not None:
                regular &= shape[axis] - spec.last_offset == rows
                shape = shape[:axis] + shape[axis + 1 :]
            fixed.append(shape)
        sizes = (rows, *(len(blank[flat]) for flat in self._bags.values()))
        return rows, sizes, repr(fixed) if regular else None

    def _join(self, requests: Sequence[Request]) -> Batch:
        joined = {}
        for spec in self._inputs:
            arrays = [each.batch[spec.name] for each in requests]
            if spec.name in self._bags:
                counts = [len(each.batch[self._bags[spec.name]]) for each in requests]
                joined[spec.name] = _join_offsets(spec, arrays, np.array(counts))
            else:
                shared = spec.name in self._shared
                joined[spec.name] = arrays[0] if shared else np.concatenate(arrays, spec.batch_axis or 0)
        return joined

    def _part(self, outputs: Batch, requests: Sequence[Request]) -> list[Batch]:
        ends = list(itertools.accumulate(each.rows for each in requests))
        parts: list[Batch] = [{} for _ in requests]
        for spec in self._signature.outputs:
            name, before = spec.name, (slice(None),) * (spec.batch_axis or 0)
            whole = outputs[name]
            for part, start, end in zip(parts, [0, *ends], ends, strict=False):
                part[name] = whole[(*before, slice(start, end))] if before else whole[start:end]
        return parts

    def _most(self, axis: int | str) -> int:
        if isinstance(axis, int):
            return axis
        limits = self._signature.axes[axis]
        return min(limits.max, limits.highest or limits.max)

    def _most_ids(self, offsets: str) -> int:
        cuts, flat = self._signature.input(offsets), self._signature.input(self._bags[offsets])
        return min(self._most(flat.shape[0]), np.iinfo(cuts.dtype).max)


def choice_of(adapter: str | None, rows: int) -> Choice:
    return [None] * rows if adapter == BASE_MODEL else adapter


def _adapters(requests: Sequence[Request]) -> Choice:
    first = requests[0].adapter
    if first != BASE_MODEL and all(each.adapter == first for each in requests):
        return first
    return [each.adapter or None for each in requests for _ in range(each.rows)]


def _join_offsets(spec: TensorSpec, arrays: Sequence[Array], counts: Array) -> Array:
    """Offsets that are wrong for their own request could be right for the batch, and take a neighbour's ids."""
    joined, lengths = np.concatenate(arrays), np.array([len(each) for each in arrays])
    ends = np.cumsum(lengths)
    firsts = ends - lengths
    wrong = bool(((joined < 0) | (joined > np.repeat(counts, lengths))).any())
    if spec.lengths:
        wrong |= bool((np.add.reduceat(joined, firsts, dtype=np.int64) != counts).any())
    else:
        wrong |= bool(joined[firsts].any() or (spec.last_offset and (joined[ends - 1] != counts).any()))
    if wrong:
        raise InputError(f"input {spec.name!r} of one of the joined requests does not fit its ids")
    if spec.lengths:
        return joined
    joined += np.repeat(np.cumsum(counts) - counts, lengths).astype(joined.dtype)
    return np.delete(joined, ends[:-1] - 1) if spec.last_offset else joined
