"""What a model takes and gives, and the one check that a batch of arrays is what it takes."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tensorsmith.errors import InputError

Array = NDArray[Any]
Batch = dict[str, Array]


@dataclass(frozen=True)
class Axis:
    """The sizes at which a dynamic axis is validated and timed."""

    min: int
    opt: int
    max: int
    lowest: int = 0
    highest: int | None = None
    """Any size is run, unless the model branches on it or limits it: the graph then holds between these only."""


@dataclass(frozen=True)
class TensorSpec:
    """One input or output. `dtype` is NumPy's name, and a string in `shape` names a dynamic axis."""

    name: str
    dtype: str
    shape: tuple[int | str, ...]
    batch_axis: int | None = None
    """The axis that counts rows. None for a tensor that all rows share, and for one cut up by `offsets`."""
    id_range: tuple[int, int] | None = None
    """The lowest and highest valid value, where every element is looked up in a table."""
    column_rows: tuple[int | None, ...] | None = None
    """For each column along `column_axis`, the rows of the table that looks it up, where columns go their own ways."""
    column_axis: int = -1
    smallest_table: int | None = None
    """The fewest rows among the tables that look up any part of it. Synthetic ids stay below this."""
    offsets: str | None = None
    """The input whose values cut this flat one (ids or their weights) into bags."""
    last_offset: bool = False
    """True on an offsets input that ends with the number of ids, and so has one entry more than bags."""
    lengths: bool = False
    """True on an input that stands for offsets and holds each bag's length instead."""

    def rows_by_column(self, unknown: int) -> Array:
        """`column_rows`, shaped to broadcast against the input."""
        rows = np.array([each or unknown for each in self.column_rows or (None,)])
        return rows.reshape(-1, *[1] * (-1 - self.column_axis))

    def describe(self) -> str:
        return f"{self.dtype} [{', '.join(map(str, self.shape))}]"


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
            array = batch[spec.name] = _convert(spec, given[spec.name])
            _check_shape(spec, array, sizes)
            if spec.id_range is not None:
                _check_ids(spec.name, array, *spec.id_range)
            if spec.column_rows is not None:
                _check_columns(spec.name, array, spec.rows_by_column(0))
        for name, axis in self.axes.items():
            if axis.lowest or axis.highest is not None:
                _check_bounds(name, axis, *sizes[name])
        for spec in self.inputs:
            if spec.offsets is not None:
                cuts = self.input(spec.offsets)
                check = _check_lengths if cuts.lengths else _check_offsets
                check(cuts, batch[cuts.name], spec.name, batch[spec.name].size)
        return batch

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


def _convert(spec: TensorSpec, value: object) -> Array:
    """Casts within a kind of number only: integers where floats belong are usually unscaled or misplaced."""
    if type(value) is np.ndarray and value.dtype == spec.dtype and value.flags.c_contiguous:
        return value
    try:
        array = np.asarray(value)
    except (ValueError, TypeError, RuntimeError) as error:
        raise InputError(
            f"input {spec.name!r} is not an array ({error}). Expected {spec.describe()}"
        ) from None
    wanted = np.dtype(spec.dtype)
    literal = isinstance(value, list | tuple | int)
    accepted = {"f": "fiu" if literal else "f", "i": "iub", "u": "iub", "b": "iub"}.get(wanted.kind, "OU")
    if array.dtype.kind not in accepted and not (literal and array.size == 0):
        example = ""
        if array.dtype.kind == "f" and array.size:
            example = f" ({_describe_first(spec.name, array, array != np.floor(array))})"
        valid = f" with ids from {spec.id_range[0]} to {spec.id_range[1]}" if spec.id_range else ""
        raise InputError(
            f"input {spec.name!r} has dtype {array.dtype}{example}. Expected {spec.describe()}{valid}"
        )
    with np.errstate(over="ignore"):
        converted = array.astype(wanted, order="C", copy=False)
    lost = np.isinf(converted) & np.isfinite(array) if wanted.kind == "f" else converted != array
    if lost.any():
        if spec.id_range is not None:
            _check_ids(spec.name, array, *spec.id_range)
        raise InputError(
            f"input {spec.name!r}: {_describe_first(spec.name, array, lost)}, which does not fit in "
            f"{spec.dtype}. Expected {spec.describe()}"
        )
    return converted


def _check_shape(spec: TensorSpec, array: Array, sizes: dict[str, tuple[int, str]]) -> None:
    fits = array.ndim == len(spec.shape)
    reason = ""
    for axis, size in zip(spec.shape, array.shape, strict=True) if fits else ():
        if isinstance(axis, int):
            fits &= axis == size
        elif (seen := sizes.setdefault(axis, (size, spec.name)))[0] != size:
            fits, reason = False, f", where {axis} is {seen[0]} as in input {seen[1]!r}"
    if not fits:
        raise InputError(
            f"input {spec.name!r} has shape {list(array.shape)}. Expected {spec.describe()}{reason}"
        )


def _check_bounds(name: str, axis: Axis, size: int, holder: str) -> None:
    if size < axis.lowest or (axis.highest is not None and size > axis.highest):
        span = f"at least {axis.lowest}" if size < axis.lowest else f"at most {axis.highest}"
        raise InputError(
            f"input {holder!r} has {name} = {size}. Expected {span}, since the model branches on that size or "
            "limits it"
        )


def _check_ids(name: str, ids: Array, low: int, high: int) -> None:
    if ids.size == 0:
        return
    if low == 0 and ids.dtype == np.int64:
        # Read as unsigned, a negative id is a huge one, so one reduction covers both ends.
        if np.maximum.reduce(ids.view(np.uint64), None) <= high:
            return
    elif low <= ids.min() and ids.max() <= high:
        return
    raise _out_of_range(name, ids, (ids < low) | (ids > high), low, high)


def _check_columns(name: str, ids: Array, rows: Array) -> None:
    wrong = ((ids < 0) | (ids >= rows)) & (rows > 0)
    if wrong.any():
        raise _out_of_range(name, ids, wrong, 0, np.broadcast_to(rows, ids.shape)[wrong][0] - 1)


def _out_of_range(name: str, ids: Array, wrong: Array, low: int, high: int) -> InputError:
    return InputError(
        f"input {name!r} has an id out of range: {_describe_first(name, ids, wrong)}. "
        f"Valid ids are {low} to {high} (a table of {high + 1} rows)"
    )


def _check_offsets(spec: TensorSpec, offsets: Array, partner: str, count: int) -> None:
    rule = f"Offsets start at 0, never decrease and stay within 0 to {count}, the length of {partner!r}"
    if spec.last_offset:
        rule += f"; the last is {count}"
    if offsets.size == 0:
        if spec.last_offset or count:
            raise InputError(f"input {spec.name!r} is empty. {rule}")
        return
    wrong = offsets > count
    wrong[1:] |= offsets[1:] < offsets[:-1]
    wrong[0] |= offsets[0] != 0
    wrong[-1] |= spec.last_offset and offsets[-1] != count
    if wrong.any():
        raise InputError(
            f"input {spec.name!r} has a bad offset: {_describe_first(spec.name, offsets, wrong)}. {rule}"
        )


def _check_lengths(spec: TensorSpec, lengths: Array, partner: str, count: int) -> None:
    rule = f"Lengths are 0 to {count} and add up to {count}, the length of {partner!r}"
    if (wrong := (lengths < 0) | (lengths > count)).any():
        raise InputError(
            f"input {spec.name!r} has a bad length: {_describe_first(spec.name, lengths, wrong)}. {rule}"
        )
    if (total := int(lengths.sum())) != count:
        raise InputError(f"input {spec.name!r} adds up to {total}. {rule}")


def _describe_first(name: str, array: Array, marked: Array) -> str:
    position = np.unravel_index(int(np.argmax(marked)), array.shape)
    return f"{name}[{', '.join(map(str, position))}] is {array[position]}"
