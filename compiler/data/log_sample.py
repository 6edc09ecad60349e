"""Validation data from the access log, for a recipe that names none.

Synthetic ids are spread evenly, so nearly all of them fall on cold rows, which real traffic seldom reads.
"""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from tensorsmith.compiler.data import sampling
from tensorsmith.compiler.data.arrays import read_arrays, read_headers
from tensorsmith.compiler.data.loading import Dataset, reading
from tensorsmith.compiler.data.opening import array_files, list_files, open_pool
from tensorsmith.compiler.data.pool import batch_limits, conform, runs, single_rows
from tensorsmith.signature import Batch, Signature
from tensorsmith.synthetic import synthetic_batch

if TYPE_CHECKING:
    from tensorsmith.compiler.export.source import Preprocessing

FILES = 8
ROWS = 4096
BATCHES = 32
TEXTS_OR_PICTURES = 256


def sample_log(path: Path, name: str, signature: Signature, preprocessing: Preprocessing) -> Dataset:
    """The log has been read through before, so it has rows, and their ids are valid."""
    with reading(path):
        if files := array_files(path, list_files(path) if path.is_dir() else [path]):
            batches, made_up = _of_arrays(files, signature)
            noun = "rows"
        else:
            pool, _ = open_pool(path, signature, preprocessing, labelled=False)
            batches, made_up = pool.take(sampling.sample(pool.sizes, TEXTS_OR_PICTURES)).batches, set()
            noun = pool.noun
    rows = sum(map(signature.count_rows, batches))
    description = (
        f"{rows:,} {noun if rows > 1 else noun.removesuffix('s')} of the access log {name}, "
        "since the recipe has no validation data"
    )
    notes = [f"{name}: {x!r} is missing or not finite, so synthetic values stand in" for x in sorted(made_up)]
    return Dataset(batches, None, rows, rows, description, {}, notes)


def _of_arrays(files: list[Path], signature: Signature) -> tuple[list[Batch], set[str]]:
    """Rows of a few files from all over the log, and the inputs that any of those files lacks."""
    names = [spec.name for spec in signature.inputs]
    files = [file for file in files if _has_rows(file, signature)]
    chosen = [files[at] for at in np.unique(np.linspace(0, len(files) - 1, FILES).round().astype(int))]
    divisible = signature.independent_rows and any(spec.batch_axis is not None for spec in signature.inputs)
    size = batch_limits(signature).max
    share = min(ROWS, BATCHES * size) // len(chosen)
    batches: list[Batch] = []
    made_up: set[str] = set()
    for file in chosen:
        given = _usable(read_arrays(file, names), signature)
        made_up |= set(names) - set(given)
        own = Signature(tuple(spec for spec in signature.inputs if spec.name in given), ())
        parts = [whole := conform(file, own, given)]
        if divisible:
            rows = sampling.sample(single_rows(own.count_rows(whole)), share)
            parts = [own.take_rows(whole, run) for run in runs(rows, size)]
        for part in parts:
            batches.append(conform(file, signature, _completed(part, own, signature, len(batches))))
    return batches, made_up


def _has_rows(file: Path, signature: Signature) -> bool:
    headers = read_headers(file)
    specs = [spec for spec in signature.inputs if spec.name in headers]
    return all(
        spec.batch_axis is None or headers[spec.name].shape[spec.batch_axis :][:1] != (int(spec.last_offset),)
        for spec in specs
    )


def _usable(arrays: Batch, signature: Signature) -> Batch:
    """Without missing values, and without one half of a pair of ids and offsets."""
    kept = {name for name, array in arrays.items() if array.dtype.kind != "f" or np.isfinite(array).all()}
    pairs = [{spec.name, spec.offsets} for spec in signature.inputs if spec.offsets is not None]
    lonely = set().union(*pairs) - set().union(*(pair for pair in pairs if pair <= kept))
    return {name: array for name, array in arrays.items() if name in kept - lonely}


def _completed(batch: Batch, own: Signature, signature: Signature, seed: int) -> Batch:
    """`own` is of the inputs that `batch` has. The others get positive values, which nearly every model takes."""
    if len(batch) == len(signature.inputs):
        return batch
    sizes = {signature.batch_name() or "": own.count_rows(batch)} | {
        axis: size
        for spec in own.inputs
        for axis, size in zip(spec.shape, batch[spec.name].shape, strict=True)
        if isinstance(axis, str)
    }
    return synthetic_batch(signature, sizes, seed, positive=True) | batch
