"""What a model takes and gives, and the one check that a batch of arrays is what it takes."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from tensorsmith.errors import InputError
from tensorsmith.signature import checks
from tensorsmith.signature.specs import Array, Axis, Batch, TensorSpec

__all__ = ["Array", "Axis", "Batch", "Signature", "TensorSpec"]


@dataclass(frozen=True)
class Signature:
    inputs: tuple[TensorSpec, ...]
    outputs: tuple[TensorSpec, ...]
    axes: dict[str, Axis] = field(default_factory=dict)
    independent_rows: bool = False
    """Whether a row's answer was the same alone as among other rows, so that batches may be cut or joined."""

    def conform(self, given: Mapping[str, object]) -> Batch:
        """Returns `given` as contiguous arrays of the declared types, or raises `InputError`."""
        self._check_names(given)
        batch: Batch = {}
        sizes: dict[str, tuple[int, str]] = {}
        for spec in self.inputs:
            array = batch[spec.name] = checks.convert(spec, given[spec.name])
            checks.check_shape(spec, array, sizes)
            if spec.id_range is not None:
                checks.check_ids(spec.name, array, *spec.id_range)
            if spec.column_rows is not None:
                checks.check_columns(spec.name, array, spec.rows_by_column(0))
        self._check_bounds(sizes)
        for spec in self.inputs:
            if spec.offsets is not None:
                cuts = self.input(spec.offsets)
                check = checks.check_lengths if cuts.lengths else checks.check_offsets
                check(cuts, batch[cuts.name], spec.name, batch[spec.name].size)
        return batch

    def check_shapes(self, batch: Batch) -> None:
        """The part of `conform` that reads no value."""
        sizes: dict[str, tuple[int, str]] = {}
        for spec in self.inputs:
            checks.check_shape(spec, batch[spec.name], sizes)
        self._check_bounds(sizes)

    def input(self, name: str) -> TensorSpec:
        return next(spec for spec in self.inputs if spec.name == name)

    def batch_name(self) -> str | None:
        """The name of the dynamic axis that counts rows."""
        # Offsets come last, since theirs may go by another name.
        offsets = {spec.offsets for spec in self.inputs}
        specs = sorted(self.inputs, key=lambda spec: spec.name in offsets)
        names = [spec.shape[spec.batch_axis] for spec in specs if spec.batch_axis is not None]
        return next((name for name in names if isinstance(name, str)), None)

    def count_rows(self, batch: Batch) -> int:
        """The number of rows in `batch`. A model without a batch axis has one."""
        for spec in self.inputs:
            if spec.batch_axis is not None:
                return int(batch[spec.name].shape[spec.batch_axis]) - spec.last_offset
        return 1

    def take_rows(self, batch: Batch, rows: Sequence[int] | Array) -> Batch:
        """The batch made of `rows`, in that order, with bags and their offsets rebuilt."""
        chosen = np.asarray(rows, np.int64)
        taken = {
            spec.name: batch[spec.name]
            if spec.batch_axis is None
            else np.take(batch[spec.name], chosen, axis=spec.batch_axis)
            for spec in self.inputs
        }
        for spec in self.inputs:
            if spec.offsets is None or self.input(spec.offsets).batch_axis is None:
                continue
            cuts, old = self.input(spec.offsets), batch[spec.offsets]
            starts = np.cumsum(old) - old if cuts.lengths else old
            bounds = np.append(starts, len(batch[spec.name])).astype(np.int64)
            lengths = bounds[chosen + 1] - bounds[chosen]
            new = np.concatenate([[0], np.cumsum(lengths)])
            taken[spec.name] = batch[spec.name][
                np.repeat(bounds[chosen] - new[:-1], lengths) + np.arange(new[-1])
            ]
            if not cuts.lengths:
                taken[cuts.name] = (new if cuts.last_offset else new[:-1]).astype(old.dtype)
        return taken

    def _check_bounds(self, sizes: Mapping[str, tuple[int, str]]) -> None:
        for name, axis in self.axes.items():
            if axis.lowest or axis.highest is not None:
                checks.check_bounds(name, axis, *sizes[name])

    def _check_names(self, given: Mapping[str, object]) -> None:
        if not isinstance(given, Mapping):
            problem = f"the inputs must be a dict of arrays, not {type(given).__name__}"
        elif len(given) == len(self.inputs) and all(spec.name in given for spec in self.inputs):
            return
        else:
            names = [spec.name for spec in self.inputs]
            problem = "; ".join(
                [f"unknown input {name!r}" for name in given if name not in names]
                + [f"missing input {name!r}" for name in names if name not in given]
            )
        expected = ", ".join(f"{spec.name}: {spec.describe()}" for spec in self.inputs)
        raise InputError(f"{problem}. Expected {expected}")
