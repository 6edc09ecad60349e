"""What every form of data offers to the sampler: units to choose from, and the batches that they make."""

from __future__ import annotations

import abc
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from tensorsmith.errors import DataError, InputError
from tensorsmith.signature import Array, Axis, Batch, Signature

STREAMED_UNITS = 256


@dataclass(frozen=True)
class Taken:
    batches: list[Batch]
    labels: list[Array] | None
    hashes: dict[Path, str]
    notes: list[str] = field(default_factory=list)


class Pool(abc.ABC):
    """A unit is one row, or one whole batch where the model's rows depend on one another."""

    sizes: Array
    """The number of rows in each unit."""
    noun: str
    """What a row is called, in the plural."""
    validation_rows: int
    """How many rows validation takes unless the recipe says."""

    @abc.abstractmethod
    def take(self, units: Array) -> Taken:
        """The batches made of `units`, which are sorted."""

    def stream(self, notes: list[str]) -> Iterator[Batch]:
        """Every unit in order, a few batches at a time. What there is to say of them is added to `notes`."""
        for units in runs(np.arange(len(self.sizes)), STREAMED_UNITS):
            taken = self.take(units)
            notes += [note for note in taken.notes if note not in notes]
            yield from taken.batches


def single_rows(count: int) -> Array:
    return np.broadcast_to(np.int64(1), count)


def batch_limits(signature: Signature) -> Axis:
    """The limits of the axis that counts rows. A model without one takes a row at a time."""
    # An offsets input may have one entry more than there are rows, so any other input is asked first.
    for spec in sorted(signature.inputs, key=lambda spec: spec.last_offset):
        if spec.batch_axis is not None and isinstance(name := spec.shape[spec.batch_axis], str):
            limits, extra = signature.axes[name], int(spec.last_offset)
            return Axis(*(max(1, size - extra) for size in (limits.min, limits.opt, limits.max)))
    return Axis(1, 1, 1)


def runs(units: Array, size: int) -> Iterator[Array]:
    return (units[start : start + size] for start in range(0, len(units), size))


def conform(path: Path, signature: Signature, arrays: Mapping[str, object]) -> Batch:
    try:
        return signature.conform(arrays)
    except InputError as error:
        raise DataError(f"{path}: {error}") from None
