"""Features as one row of an input, and how they fill in what a request leaves out."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from tensorsmith.errors import InputError
from tensorsmith.settings.values import show, suggest
from tensorsmith.signature import Array, Batch, Signature, TensorSpec, checks

MOST_ELEMENTS = 1 << 24
"""In what one request is given."""


class Rows:
    """A feature is an input's value for one row. For a bag it is the list of ids, and the offsets follow from it."""

    def __init__(self, signature: Signature) -> None:
        self._signature = signature
        cuts = {spec.offsets for spec in signature.inputs}
        self._specs = {spec.name: spec for spec in signature.inputs if spec.name not in cuts}
        groups: dict[str, list[str]] = {}
        for spec in self._specs.values():
            groups.setdefault(spec.offsets or spec.name, []).append(spec.name)
        self._groups = groups
        """A bag's ids and weights go together, under the name of their offsets."""

    def read(self, written: Mapping[str, object]) -> Batch:
        """Checked features, each with a batch axis of one row. Raises `InputError`."""
        features = {name: self._read_one(name, value) for name, value in written.items()}
        for names in self._groups.values():
            if (
                len(names) > 1
                and len({len(features[name]) if name in features else None for name in names}) > 1
            ):
                raise InputError(f"the features {' and '.join(names)} make one bag. Give all, equally long")
        self.check_sizes(features)
        return features

    def check_sizes(self, features: Batch) -> None:
        """Raises `InputError` if no request could take these features together."""
        sizes: dict[str, tuple[int, str]] = {}
        for name, array in features.items():
            checks.check_shape(self._specs[name], array, sizes)
        sizes.pop(self._signature.batch_name() or "", None)
        for name, (size, holder) in sizes.items():
            if axis := self._signature.axes.get(name):
                # The bags of several rows may add up to the lowest size.
                bounds = replace(axis, lowest=0) if self._specs[holder].offsets else axis
                checks.check_bounds(name, bounds, size, holder)

    def clashing(self, own: Batch, others: Batch) -> list[str]:
        """Those of `own` that give an axis another size than `others` do."""
        sizes = {axis: size for name, array in others.items() for axis, size in self._sizes(name, array)}
        return [
            name
            for name, array in own.items()
            if any(sizes.get(axis, size) != size for axis, size in self._sizes(name, array))
        ]

    def _sizes(self, name: str, array: Array) -> list[tuple[int | str, int]]:
        return list(zip(self._specs[name].shape, array.shape, strict=True))

    def lacking(self, inputs: Batch) -> list[str]:
        """The features that could fill in what `inputs` leaves out."""
        return [
            name
            for group, names in self._groups.items()
            if group not in inputs and not any(name in inputs for name in names)
            for name in names
        ]

    def fill(self, inputs: Batch, features: Batch, names: Sequence[str]) -> Batch:
        """`inputs`, with each of `names` repeated for all its rows."""
        count = self._count_rows(inputs)
        if count * sum([max(1, features[name].size) for name in names]) > MOST_ELEMENTS:
            raise InputError(
                f"the request has {count:,} rows, which is too many to fill in. Send fewer at once"
            )
        filled = dict(inputs)
        for name in names:
            spec, row = self._specs[name], features[name]
            if spec.offsets:
                filled[name] = np.concatenate([row] * count) if count else row[:0]
                filled[spec.offsets] = _offsets(self._signature.input(spec.offsets), count, len(row))
            else:
                filled[name] = (
                    row if spec.batch_axis is None or count == 1 else row.repeat(count, spec.batch_axis)
                )
        return filled

    def _count_rows(self, inputs: Batch) -> int:
        for spec in self._signature.inputs:
            if (
                spec.batch_axis is not None
                and spec.name in inputs
                and inputs[spec.name].ndim > spec.batch_axis
            ):
                return max(0, int(inputs[spec.name].shape[spec.batch_axis]) - spec.last_offset)
        return 1

    def _read_one(self, name: str, value: object) -> Array:
        if (spec := self._specs.get(name)) is None:
            raise InputError(
                f"there is no feature {show(name)}. {suggest(name, self._specs)}The features are "
                f"{', '.join(self._specs)}"
            )
        array = checks.convert(spec, value)
        if array.dtype.kind != "b" and bool in map(type, np.array(value, object).flat):
            raise InputError(f"the feature {name!r} holds true or false. Expected {spec.describe()}")
        if spec.batch_axis is not None and array.ndim == len(spec.shape) - 1:
            array = array.reshape(*array.shape[: spec.batch_axis], 1, *array.shape[spec.batch_axis :])
        checks.check_shape(spec, array, {})
        if spec.batch_axis is not None and (count := array.shape[spec.batch_axis]) != 1:
            raise InputError(f"the feature {name!r} has {count} rows. Give its value for one row")
        if array.dtype.kind == "f" and not np.isfinite(array).all():
            raise InputError(f"the feature {name!r} holds NaN or infinity. Give finite numbers")
        if spec.id_range is not None:
            checks.check_ids(name, array, *spec.id_range)
        if spec.column_rows is not None:
            checks.check_columns(name, array, spec.rows_by_column(0))
        return array


def _offsets(spec: TensorSpec, bags: int, length: int) -> Array:
    cuts = np.full(bags, length) if spec.lengths else np.arange(bags + spec.last_offset) * length
    return checks.convert(spec, cuts)
