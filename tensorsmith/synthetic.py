"""Seeded inputs that a model accepts, for timing it and for checking it where there is no data."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np

from tensorsmith.signature import Array, Batch, Signature, TensorSpec


def synthetic_batch(
    signature: Signature,
    sizes: Mapping[str, int] | None = None,
    seed: int = 0,
    *,
    positive: bool = False,
    one_run: bool = False,
) -> Batch:
    """A batch with each axis at its `opt` size, or at the one in `sizes`.

    `positive` is for models that take a logarithm or divide by a count: no float, count or bag's length is then
    zero or less, and no id is 0, which often stands for padding.

    In the `shared` inputs, about half of the rows repeat the row before them, or with `one_run` all do.
    """
    rng = np.random.default_rng(seed)
    lengths = {name: axis.opt for name, axis in signature.axes.items()} | dict(sizes or {})
    cuts = {spec.offsets: spec for spec in signature.inputs if spec.offsets is not None}
    batch_name = signature.batch_name()
    for spec in map(signature.input, cuts):
        # Offsets under an axis name of their own still count the batch's rows.
        if batch_name is not None and isinstance(axis := spec.shape[0], str) and axis != batch_name:
            lengths[axis] = lengths[batch_name] + spec.last_offset
        # Ids need a bag to be in.
        if isinstance(axis := spec.shape[0], str) and lengths[axis] <= spec.last_offset:
            lengths[axis] = int(spec.last_offset)
            if isinstance(flat := cuts[spec.name].shape[0], str):
                lengths[flat] = 0

    def shape(spec: TensorSpec) -> tuple[int, ...]:
        return tuple(lengths[axis] if isinstance(axis, str) else axis for axis in spec.shape)

    batch = {
        spec.name: np.asarray(
            _offsets(rng, spec, shape(spec)[0], shape(cuts[spec.name])[0], positive)
            if spec.name in cuts
            else _values(rng, spec, shape(spec), positive),
            spec.dtype,
        )
        for spec in signature.inputs
    }
    if any(spec.shared for spec in signature.inputs) and (rows := signature.count_rows(batch)):
        new = rng.random(rows) < (0 if one_run else 0.5)
        _repeat_rows(signature, batch, np.maximum.accumulate(np.arange(rows) * new))
    return batch


def _repeat_rows(signature: Signature, batch: Batch, sources: Array) -> None:
    """Bags get one length, so that the number of ids stays. The last takes those that are left over."""
    rows = len(sources)
    for spec in (spec for spec in signature.inputs if spec.shared):
        array = batch[spec.name]
        if spec.offsets is not None:
            cuts, length = signature.input(spec.offsets), len(array) // rows
            array[: rows * length] = array[: rows * length].reshape(rows, length)[sources].ravel()
            edges = np.append(np.arange(rows) * length, len(array))
            batch[cuts.name][:] = np.diff(edges) if cuts.lengths else edges[: rows + cuts.last_offset]
        elif all(each.offsets != spec.name for each in signature.inputs):
            batch[spec.name] = np.take(array, sources, spec.batch_axis)


def _values(rng: np.random.Generator, spec: TensorSpec, shape: tuple[int, ...], positive: bool) -> Array:
    if spec.smallest_table is not None:
        rows = spec.rows_by_column(spec.smallest_table) if spec.column_rows else spec.smallest_table
        end = np.minimum(rows, np.iinfo(spec.dtype).max) if "int" in spec.dtype else 2
        return rng.integers(np.minimum(int(positive), end - 1), end, shape)
    if ("mask" in spec.name.lower() or spec.dtype == "bool") and len(shape) >= 2:
        return _padding_mask(rng, shape)
    if np.dtype(spec.dtype).kind == "f":
        return rng.uniform(0.05, 0.95, shape) if positive else rng.standard_normal(shape, np.float32)
    # Nothing is known of what other integers mean. As indices or flags, 0 and 1 are nearly always valid.
    return rng.integers(int(positive), 2, shape)


def _padding_mask(rng: np.random.Generator, shape: tuple[int, ...]) -> Array:
    """Each row is padded, on the right or on the left, and holds both values where it has room for both."""
    length = shape[-1]
    mask = np.arange(length) < rng.integers(1, max(length, 2), (*shape[:-1], 1))
    return np.where(rng.random((*shape[:-1], 1)) < 0.25, mask[..., ::-1], mask)


def _offsets(rng: np.random.Generator, spec: TensorSpec, length: int, ids: int, even: bool) -> Array:
    bags = max(1, length - spec.last_offset)
    offsets = np.arange(length) * ids // bags if even else np.sort(rng.integers(0, ids + 1, length))
    offsets[:1] = 0
    if spec.last_offset:
        offsets[-1:] = ids
    return np.diff(offsets, append=ids) if spec.lengths else offsets
