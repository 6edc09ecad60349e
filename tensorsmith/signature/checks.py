"""Checks one array against its spec, and words what is wrong with it as an `InputError`."""

from __future__ import annotations

import numpy as np

from tensorsmith.errors import InputError
from tensorsmith.signature.specs import Array, Axis, TensorSpec


def convert(spec: TensorSpec, value: object) -> Array:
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
            check_ids(spec.name, array, *spec.id_range)
        raise InputError(
            f"input {spec.name!r}: {_describe_first(spec.name, array, lost)}, which does not fit in "
            f"{spec.dtype}. Expected {spec.describe()}"
        )
    return converted


def check_shape(spec: TensorSpec, array: Array, sizes: dict[str, tuple[int, str]]) -> None:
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


def check_bounds(name: str, axis: Axis, size: int, holder: str) -> None:
    if size < axis.lowest or (axis.highest is not None and size > axis.highest):
        span = f"at least {axis.lowest}" if size < axis.lowest else f"at most {axis.highest}"
        raise InputError(
            f"input {holder!r} has {name} = {size}. Expected {span}, since the model branches on that size or "
            "limits it"
        )


def check_ids(name: str, ids: Array, low: int, high: int) -> None:
    if ids.size == 0:
        return
    if low == 0 and ids.dtype == np.int64:
        # Read as unsigned, a negative id is a huge one, so one reduction covers both ends.
        if np.maximum.reduce(ids.view(np.uint64), None) <= high:
            return
    elif low <= ids.min() and ids.max() <= high:
        return
    raise _out_of_range(name, ids, (ids < low) | (ids > high), low, high)


def check_columns(name: str, ids: Array, rows: Array) -> None:
    wrong = ((ids < 0) | (ids >= rows)) & (rows > 0)
    if wrong.any():
        raise _out_of_range(name, ids, wrong, 0, np.broadcast_to(rows, ids.shape)[wrong][0] - 1)


def _out_of_range(name: str, ids: Array, wrong: Array, low: int, high: int) -> InputError:
    return InputError(
        f"input {name!r} has an id out of range: {_describe_first(name, ids, wrong)}. "
        f"Valid ids are {low} to {high} (a table of {high + 1} rows)"
    )


def check_offsets(spec: TensorSpec, offsets: Array, partner: str, count: int) -> None:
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


def check_lengths(spec: TensorSpec, lengths: Array, partner: str, count: int) -> None:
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
