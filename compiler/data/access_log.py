"""Streams all of an access log, in any form that `data` takes, as batches of the inputs that ids come from."""

from __future__ import annotations

import abc
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from tensorsmith.compiler.data.arrays import read_arrays, read_headers
from tensorsmith.compiler.data.npz import LABEL
from tensorsmith.compiler.data.opening import array_files, check_exists, list_files, open_pool, unused_files
from tensorsmith.compiler.data.pool import Pool, conform
from tensorsmith.compiler.data.windows.loading import WINDOW, Windows
from tensorsmith.compiler.data.windows.pools import MASK, open_windows
from tensorsmith.decoder import INPUT_IDS
from tensorsmith.errors import DataError, InputError
from tensorsmith.hashing import hash_file, hash_json
from tensorsmith.settings.values import suggest
from tensorsmith.signature import Array, Batch, Signature, TensorSpec, checks

if TYPE_CHECKING:
    from tensorsmith.compiler.export.source import Preprocessing

PART_ELEMENTS = 1 << 20


@dataclass(frozen=True)
class Part:
    batch: Batch
    file: Path
    first_row: int
    """In `file`."""
    start: float
    end: float
    """Where it lies in the log, as shares of the whole."""
    signature: Signature | None = None
    """Given where the batch's rows can be taken apart."""


class AccessLog(abc.ABC):
    files: list[Path]
    notes: list[str]
    noun = "rows"
    count = 0
    """How many of `noun` have been streamed."""

    @abc.abstractmethod
    def parts(self) -> Iterator[Part]:
        """In the order of the files' names, and of their rows."""

    def digest(self, root: Path) -> str:
        """One hash, since a log may have a million files. Their order matters, and their names do not."""
        return hash_file(root) if root.is_file() else hash_json([hash_file(file) for file in self.files])


def open_log(
    path: Path,
    signature: Signature,
    preprocessing: Preprocessing,
    needed: Collection[str],
    shapes_only: Collection[str],
) -> AccessLog:
    """Files may leave out the inputs that are not `needed`, and those that are needed for their shapes only."""
    check_exists(path)
    files = list_files(path) if path.is_dir() else [path]
    if arrays := array_files(path, files):
        return _Arrays(arrays, unused_files(files, arrays), signature, needed, shapes_only)
    return _Samples(path, files, *open_pool(path, signature, preprocessing, labelled=False))


class _Arrays(AccessLog):
    def __init__(
        self,
        files: list[Path],
        notes: list[str],
        signature: Signature,
        needed: Collection[str],
        shapes_only: Collection[str],
    ) -> None:
        self.files, self.notes, self._signature = files, notes, signature
        self._needed = {*needed, *(signature.input(name).offsets or name for name in needed)}
        self._shapes_only = shapes_only
        required = [spec.name for spec in signature.inputs if spec.name in self._needed - set(shapes_only)]
        sizes = [_check_names(file, [spec.name for spec in signature.inputs], required) for file in files]
        self._edges = np.cumsum([0, *sizes]) / max(1, sum(sizes))

    def parts(self) -> Iterator[Part]:
        for file, start, end in zip(self.files, self._edges[:-1], self._edges[1:], strict=True):
            if not self._needed:
                self.count += _rows_by_headers(file, self._signature)
                continue
            batch, signature = self._read(file)
            rows = signature.count_rows(batch)
            self.count += rows
            if not signature.independent_rows or all(spec.batch_axis is None for spec in signature.inputs):
                yield Part(batch, file, 0, start, end)
                continue
            step = max(1, PART_ELEMENTS * rows // max(1, sum(array.size for array in batch.values())))
            for first in range(0, rows, step):
                stop = min(rows, first + step)
                part = batch if step >= rows else signature.take_rows(batch, np.arange(first, stop))
                low, high = (start + (end - start) * row / rows for row in (first, stop))
                yield Part(part, file, first, low, high, signature)

    def _read(self, file: Path) -> tuple[Batch, Signature]:
        whole = self._signature
        arrays = read_arrays(file, self._needed)
        sizes = {
            axis: size
            for name, array in arrays.items()
            for axis, size in zip(whole.input(name).shape, array.shape, strict=False)
        }
        for spec in (whole.input(name) for name in self._shapes_only if name not in arrays):
            shape = [axis if isinstance(axis, int) else sizes.get(axis, -1) for axis in spec.shape]
            if -1 in shape:
                raise DataError(f"{file}: missing input {spec.name!r}, whose shape the ids depend on. Add it")
            arrays[spec.name] = np.zeros(shape, spec.dtype)
        specs = [spec for spec in whole.inputs if spec.name in arrays]
        # Ids are checked apart, so that the error can name their row.
        unchecked = tuple(replace(spec, id_range=None, column_rows=None) for spec in specs)
        signature = Signature(unchecked, (), {}, whole.independent_rows)
        batch = conform(file, signature, arrays)
        for spec in specs:
            _check_ids(file, spec, batch, signature)
        return batch, signature


def _check_names(file: Path, known: Sequence[str], required: Sequence[str]) -> int:
    """Returns how many elements the `required` arrays have."""
    headers = read_headers(file)
    if unknown := [name for name in headers if name not in known and name != LABEL]:
        raise DataError(
            f"{file}: unknown input {unknown[0]!r}, from row 0 on. {suggest(unknown[0], known)}"
            f"An access log holds the model's inputs ({', '.join(known)}) and optionally {LABEL!r}"
        )
    if missing := [name for name in required if name not in headers]:
        raise DataError(
            f"{file}: missing input {missing[0]!r}. An access log needs every input that ids or their offsets "
            f"come from: {', '.join(required)}"
        )
    return sum(int(np.prod(headers[name].shape)) for name in required)


def _rows_by_headers(file: Path, signature: Signature) -> int:
    headers = read_headers(file)
    for spec in signature.inputs:
        if spec.name in headers and spec.batch_axis is not None:
            for size in headers[spec.name].shape[spec.batch_axis :][:1]:
                return max(0, int(size) - spec.last_offset)
    return int(any(spec.name in headers for spec in signature.inputs))


def _check_ids(file: Path, spec: TensorSpec, batch: Batch, signature: Signature) -> None:
    ids = batch[spec.name]

    def refuse(error: InputError, wrong: Array) -> DataError:
        position = np.unravel_index(int(np.argmax(wrong)), ids.shape)
        row = position[spec.batch_axis or 0] if position else 0
        if spec.offsets is not None:
            cuts = batch[spec.offsets]
            starts = np.cumsum(cuts) - cuts if signature.input(spec.offsets).lengths else cuts
            row = np.searchsorted(starts, row, side="right") - 1
        return DataError(f"{file}: row {row}: {error}")

    if spec.id_range is not None:
        low, high = spec.id_range
        try:
            checks.check_ids(spec.name, ids, low, high)
        except InputError as error:
            raise refuse(error, (ids < low) | (ids > high)) from None
    if spec.column_rows is not None:
        rows = spec.rows_by_column(0)
        try:
            checks.check_columns(spec.name, ids, rows)
        except InputError as error:
            raise refuse(error, ((ids < 0) | (ids >= rows)) & (rows > 0)) from None


class _Samples(AccessLog):
    """Texts or pictures, which the model's own preprocessing turns into batches."""

    def __init__(self, path: Path, files: list[Path], pool: Pool, notes: list[str]) -> None:
        self.files, self.notes, self.noun = files, notes, pool.noun
        self._path, self._pool = path, pool

    def parts(self) -> Iterator[Part]:
        total = len(self._pool.sizes)
        for batch in self._pool.stream(self.notes):
            first = self.count
            self.count += len(next(iter(batch.values())))
            yield Part(batch, self._path, first, first / total, self.count / total)


class WindowLog(AccessLog):
    """A decoder's log. Each part is one window, as the feed of a step."""

    def __init__(self, path: Path, vocabulary: int, context: int, text_files: Mapping[str, bytes]) -> None:
        self._path, self._width = path, min(WINDOW, context)
        self._pool = pool = open_windows(path, text_files, vocabulary, self._width, shared=False)
        self.files, self.notes, self.noun = pool.files, pool.notes, pool.noun
        for file in array_files(path, self.files):
            _check_names(file, [INPUT_IDS, MASK], [INPUT_IDS])

    def parts(self) -> Iterator[Part]:
        total = self._pool.count
        for unit, ids in enumerate(self._pool.stream()):
            self.count += 1
            for start in range(0, len(ids), self._width):
                (step,) = Windows([ids[start : start + self._width]], "").steps()
                yield Part(step, self._path, unit, unit / total, unit / total)
