"""Loads the data that a recipe or a command names, sampled to size and described for the report."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from tensorsmith.compiler.data import sampling
from tensorsmith.compiler.data.opening import open_pool
from tensorsmith.compiler.data.pool import Pool
from tensorsmith.errors import DataError
from tensorsmith.signature import Array, Batch, Signature

if TYPE_CHECKING:
    from tensorsmith.compiler.export.source import Preprocessing
    from tensorsmith.compiler.recipe import RecipeFile

CALIBRATION_ROWS = 512
SHARED_CONTENT = "calibration and validation share a file's content, so the gates may flatter the result"


@dataclass(frozen=True)
class Dataset:
    batches: list[Batch]
    labels: list[Array] | None
    """One for each batch, whose first axis counts that batch's rows. Calibration data has none."""
    rows: int
    available: int
    description: str
    hashes: dict[str, str]
    """The sha256 of each file, or one for a folder of pictures, under names that are not absolute paths."""
    notes: list[str]
    """What was skipped, cut or left unused."""


def load_datasets(
    file: RecipeFile, signature: Signature, preprocessing: Preprocessing
) -> tuple[Dataset | None, Dataset | None]:
    """The recipe's calibration and validation data."""
    data = file.recipe.data
    loader = _Loader(signature, preprocessing, data.samples, file.portable)
    first, second = (
        file.resolve(written) if written else None for written in (data.calibration, data.validation)
    )
    if first and second:
        with reading(first):
            if first.samefile(second):
                return loader.load_parts(second)
    calibration = loader.load(first, validation=False) if first else None
    validation = loader.load(second, validation=True) if second else None
    if calibration and validation and set(calibration.hashes.values()) & set(validation.hashes.values()):
        validation = dataclasses.replace(validation, notes=[*validation.notes, SHARED_CONTENT])
    return calibration, validation


def load_dataset(
    path: Path, signature: Signature, preprocessing: Preprocessing, samples: int | None
) -> Dataset:
    """Validation data from `path`, of at most `samples` rows or else the default for its form."""
    if samples is not None and samples < 1:
        raise DataError(f"cannot take {samples} rows of {path}. Ask for 1 or more")
    return _Loader(signature, preprocessing, samples, name_from(path)).load(path, validation=True)


def name_from(path: Path) -> Callable[[Path], str]:
    """Names `path` and the files below it without the folders above it."""
    return lambda file: (path.resolve().name / file.relative_to(path)).as_posix()


@dataclass(frozen=True)
class _Loader:
    signature: Signature
    preprocessing: Preprocessing
    samples: int | None
    name: Callable[[Path], str]

    def load(self, path: Path, *, validation: bool) -> Dataset:
        with reading(path):
            pool, notes = open_pool(path, self.signature, self.preprocessing, labelled=validation)
            limit = self.samples or (pool.validation_rows if validation else CALIBRATION_ROWS)
            return self._dataset(path, pool, sampling.sample(pool.sizes, limit), notes, "")

    def load_parts(self, path: Path) -> tuple[Dataset, Dataset]:
        pool, notes = open_pool(path, self.signature, self.preprocessing, labelled=True)
        if len(pool.sizes) < 2:
            whole = "one batch, which cannot be cut because the model's rows depend on one another"
            raise DataError(
                f"{path} is named for both calibration and validation, which need different rows, but it "
                f"holds {'only one row' if pool.sizes[0] == 1 else whole}. Give two files, or a folder of several"
            )
        first, second = sampling.split(
            pool.sizes, self.samples or CALIBRATION_ROWS, self.samples or pool.validation_rows
        )
        calibration = self._dataset(path, pool, first, notes, ", none of them used for validation")
        validation = self._dataset(path, pool, second, notes, ", none of them used for calibration")
        return dataclasses.replace(calibration, labels=None), validation

    def _dataset(self, path: Path, pool: Pool, units: Array, notes: list[str], apart: str) -> Dataset:
        taken = pool.take(units)
        rows, available = int(pool.sizes[units].sum()), int(pool.sizes.sum())
        name = self.name(path)
        if rows == available:
            description = f"{rows:,} {pool.noun if rows > 1 else pool.noun.removesuffix('s')} of {name}"
        else:
            how = "sampled" if pool.sizes.max() == 1 else "sampled as whole batches"
            description = (
                f"{rows:,} of {available:,} {pool.noun} of {name}, {how} with seed {sampling.SEED}{apart}"
            )
        notes = notes + taken.notes
        if self.samples and rows > self.samples:
            notes.append(
                f"{rows:,} rows were taken rather than {self.samples:,}, because the model's rows depend on "
                "one another and a batch cannot be cut"
            )
        hashes = {self.name(file): digest for file, digest in taken.hashes.items()}
        named = [f"{name}: {note}" for note in notes]
        return Dataset(taken.batches, taken.labels, rows, available, description, hashes, named)


@contextlib.contextmanager
def reading(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise DataError(
            f"{error.filename or path} cannot be read: {error.strerror}. Check the path and its permissions"
        ) from None
