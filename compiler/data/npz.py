"""Data in .npz files, each one batch: an array for each input, and optionally `label`."""

from __future__ import annotations

from pathlib import Path

import numpy as np

from tensorsmith.compiler.data.arrays import Header, read_arrays, read_headers
from tensorsmith.compiler.data.labels import Classes
from tensorsmith.compiler.data.pool import Pool, Taken, batch_limits, conform, runs, single_rows
from tensorsmith.errors import DataError
from tensorsmith.hashing import hash_file
from tensorsmith.signature import Array, Batch, Signature

LABEL = "label"
VALIDATION_ROWS = 100_000
VALIDATION_BYTES = 256 << 20


class NpzPool(Pool):
    """Holds one file in memory at a time, so a folder may be larger than memory."""

    noun = "rows"

    def __init__(self, paths: list[Path], signature: Signature, classes: Classes | None) -> None:
        self._paths = paths
        self._signature = signature
        self._classes = classes
        self._inputs = [spec.name for spec in signature.inputs]
        self._has_rows = any(spec.batch_axis is not None for spec in signature.inputs)
        self._divisible = signature.independent_rows and self._has_rows

        self._rows: list[int] = []
        nbytes = 1
        for path in paths:
            headers = read_headers(path)
            self._rows.append(self._declared_rows(path, headers))
            if self._rows[-1] <= 0:
                raise DataError(f"{path} has no rows. Save at least one, or remove the file")
            nbytes += sum(headers[name].nbytes for name in self._inputs)
        total = sum(self._rows)
        self.sizes = single_rows(total) if self._divisible else np.array(self._rows)
        self.validation_rows = max(1, min(VALIDATION_ROWS, VALIDATION_BYTES * total // nbytes))

    def take(self, units: Array) -> Taken:
        batches: list[Batch] = []
        labels: list[Array] = []
        unused: set[str] = set()
        labelled: dict[bool, Path] = {}
        start = 0
        for path, rows in zip(self._paths, self._rows, strict=True):
            end = start + (rows if self._divisible else 1)
            chosen = units[np.searchsorted(units, start) : np.searchsorted(units, end)] - start
            start = end
            batch, label, extra = self._read(path)
            unused |= extra
            labelled.setdefault(label is not None, path)
            for run in runs(chosen, batch_limits(self._signature).max):
                whole = not self._divisible or len(run) == rows
                batches.append(batch if whole else self._signature.take_rows(batch, run))
                if label is not None:
                    labels.append(label if whole else label[run])
        if len(labelled) == 2:
            raise DataError(
                f"{labelled[False]} has no {LABEL!r} array, but {labelled[True].name} has one. "
                "Give labels in every file or in none"
            )
        notes = [f"the array {name!r} is no input of the model and was not used" for name in sorted(unused)]
        return Taken(batches, labels or None, {path: hash_file(path) for path in self._paths}, notes)

    def _declared_rows(self, path: Path, headers: dict[str, Header]) -> int:
        specs = self._signature.inputs
        if not all(
            spec.name in headers and len(headers[spec.name].shape) == len(spec.shape) for spec in specs
        ):
            # Only the signature words what is wrong, and it needs the arrays for that.
            return self._signature.count_rows(self._read(path)[0])
        outlines = {name: np.broadcast_to(np.False_, headers[name].shape) for name in self._inputs}
        return self._signature.count_rows(outlines)

    def _read(self, path: Path) -> tuple[Batch, Array | None, set[str]]:
        arrays = read_arrays(path)
        label = None if LABEL in self._inputs else arrays.pop(LABEL, None)
        extra = set(arrays) - set(self._inputs)
        # Where an input is missing, an extra array is probably that input misspelt, so the error lists it.
        if all(name in arrays for name in self._inputs):
            arrays = {name: arrays[name] for name in self._inputs}
        batch = conform(path, self._signature, arrays)
        for name, array in batch.items():
            _check_finite(path, name, array)
        if label is None or self._classes is None:
            return batch, None, extra
        return batch, self._check_label(path, np.atleast_1d(label), batch, self._classes), extra

    def _check_label(self, path: Path, label: Array, batch: Batch, classes: Classes) -> Array | None:
        rows = self._signature.count_rows(batch)
        # A model with a fixed batch counts as one row, yet may answer for several.
        fixed = [] if self._has_rows else [spec.shape[0] for spec in self._signature.outputs if spec.shape]
        if len(label) != rows and len(label) not in fixed:
            raise DataError(
                f"{path}: {LABEL!r} has {len(label):,} entries, but the inputs have {rows:,} rows. "
                "Give one label for each row"
            )
        if label.dtype.kind in "US" and label.size == len(label):
            words = [
                word.decode(errors="replace") if isinstance(word, bytes) else str(word) for word in label.flat
            ]
            return classes.read(words, lambda row: f"{path}: {LABEL}[{row}]")
        if label.dtype.kind not in "biuf":
            raise DataError(f"{path}: {LABEL!r} has dtype {label.dtype}. {classes.describe()}")
        _check_finite(path, LABEL, label)
        return label


def _check_finite(path: Path, name: str, array: Array) -> None:
    if array.dtype.kind != "f":
        return
    wrong = ~np.isfinite(array)
    if "mask" in name.lower():
        # An additive attention mask hides a position with minus infinity.
        wrong &= ~np.isneginf(array)
    if wrong.any():
        position = np.unravel_index(int(np.argmax(wrong)), array.shape)
        found = "NaN" if np.isnan(array[position]) else f"{array[position]} (infinite)"
        raise DataError(
            f"{path}: {name}[{', '.join(map(str, position))}] is {found}; values that are not finite in this "
            f"array: {int(wrong.sum()):,}. Remove or fill those rows"
        )
