"""Loads a decoder's data as windows, sampled to size and described for the report."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np

from tensorsmith.compiler.data.loading import SHARED_CONTENT, name_from, reading
from tensorsmith.compiler.data.sampling import SEED
from tensorsmith.compiler.data.windows.pools import WindowPool, open_windows
from tensorsmith.compiler.recipe import GENERATED, RecipeFile
from tensorsmith.decoder import INPUT_IDS, LOGIT_ROWS, POSITIONS, DecoderRecord
from tensorsmith.errors import DataError
from tensorsmith.hashing import hash_file
from tensorsmith.signature import Array, Batch

WINDOW = 512
CALIBRATION_TOKENS = 16_384
VALIDATION_TOKENS = 4096
VALIDATION_LOGITS = 1 << 28
"""The source's logits are kept on disk, and this many take 1 GiB."""


@dataclass(frozen=True)
class Windows:
    sequences: list[Array]
    """int64 and 1-D. Their lengths may differ."""
    description: str
    hashes: dict[str, str] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    synthetic: bool = False

    def steps(self) -> list[Batch]:
        """Feeds of a step without a pool, which ask for no logits. Short windows share one."""
        groups: list[list[Array]] = []
        for ids in self.sequences:
            if not groups or sum(map(len, groups[-1])) + len(ids) > WINDOW:
                groups.append([])
            groups[-1].append(ids)
        return [
            {
                INPUT_IDS: np.concatenate(group),
                POSITIONS: np.concatenate([np.arange(len(ids), dtype=np.int64) for ids in group]),
                LOGIT_ROWS: np.zeros(0, np.int64),
            }
            for group in groups
        ]


def validation_tokens(record: DecoderRecord) -> int:
    return min(VALIDATION_TOKENS, VALIDATION_LOGITS // record.vocabulary)


def load_windows(
    file: RecipeFile, record: DecoderRecord, text_files: Mapping[str, bytes]
) -> tuple[Windows | None, Windows | None]:
    """The recipe's calibration data, which is None for `generated`, and its validation data."""
    data = file.recipe.data
    loader = _Loader(record, text_files, data.samples, file.portable)
    first = file.resolve(data.calibration) if data.calibration and data.calibration != GENERATED else None
    second = file.resolve(data.validation) if data.validation else None
    if first and second:
        with reading(first):
            if first.samefile(second):
                return loader.load_parts(second)
    calibration = loader.load(first, CALIBRATION_TOKENS) if first else None
    validation = loader.load(second, validation_tokens(record)) if second else None
    if calibration and validation and set(calibration.hashes.values()) & set(validation.hashes.values()):
        validation = replace(validation, notes=[*validation.notes, SHARED_CONTENT])
    return calibration, validation


def load_validation_windows(
    path: Path, record: DecoderRecord, text_files: Mapping[str, bytes], samples: int | None
) -> Windows:
    return _Loader(record, text_files, samples, name_from(path)).load(path, validation_tokens(record))


@dataclass(frozen=True)
class _Loader:
    record: DecoderRecord
    text_files: Mapping[str, bytes]
    samples: int | None
    name: Callable[[Path], str]

    @property
    def width(self) -> int:
        return min(WINDOW, self.record.longest)

    def load(self, path: Path, tokens: int) -> Windows:
        with reading(path):
            pool, order = self._open(path, shared=False)
            return self._take(path, pool, order, tokens, "")[0]

    def load_parts(self, path: Path) -> tuple[Windows, Windows]:
        pool, order = self._open(path, shared=True)
        if pool.count < 2:
            raise DataError(
                f"{path} is named for both calibration and validation, which need different parts, but it holds "
                f"only one {pool.noun.removesuffix('s')}. Give more, or two files"
            )
        apart = ", none of them used for "
        calibration, used = self._take(
            path, pool, order[: pool.count // 2], CALIBRATION_TOKENS, apart + "validation"
        )
        validation, _ = self._take(
            path, pool, order[used:], validation_tokens(self.record), apart + "calibration"
        )
        return calibration, validation

    def _open(self, path: Path, *, shared: bool) -> tuple[WindowPool, Array]:
        pool = open_windows(path, self.text_files, self.record.vocabulary, self.width, shared=shared)
        return pool, np.random.default_rng(SEED).permutation(pool.count)

    def _take(
        self, path: Path, pool: WindowPool, order: Array, tokens: int, apart: str
    ) -> tuple[Windows, int]:
        """The first of `order`, up to `samples` windows or else about `tokens`, and how many units that used."""
        taken: dict[int, Array] = {}
        used = cut = total = 0
        for unit, ids in _in_order(pool, order):
            used += 1
            # A single token predicts nothing that the data could confirm.
            if len(ids) >= min(2, self.width):
                taken[unit] = ids[: self.width]
                cut += len(ids) > self.width
                total += len(taken[unit])
            if len(taken) == self.samples or (self.samples is None and total >= tokens):
                break
        if not taken:
            raise DataError(
                f"{path} has too little: a decoder needs runs of two tokens or more. Add more text"
            )
        if (highest := max(int(ids.max()) for ids in taken.values())) >= self.record.vocabulary:
            raise DataError(
                f"{path}: the tokenizer gives the id {highest}, and the model's ids end at "
                f"{self.record.vocabulary - 1}. Give the model its own tokenizer"
            )

        name, count = self.name(path), len(taken)
        if used == pool.count:
            description = f"{total:,} tokens in {count:,} {pool.noun[: None if count > 1 else -1]} of {name}"
        else:
            how = f"sampled with seed {SEED}{apart}"
            description = f"{total:,} tokens in {count:,} of {pool.count:,} {pool.noun} of {name}, {how}"
        notes = list(pool.notes)
        if cut:
            notes.append(f"texts cut to {self.width:,} tokens: {cut:,} of {count:,}")
        if used > count:
            notes.append(f"{pool.noun} of fewer than two tokens were skipped: {used - count:,}")
        hashes = {self.name(file): hash_file(file) for file in pool.files}
        sequences = [taken[unit] for unit in sorted(taken)]
        return Windows(sequences, description, hashes, [f"{name}: {note}" for note in notes]), used


def _in_order(pool: WindowPool, order: Array) -> Iterator[tuple[int, Array]]:
    """Reads in rounds that grow, so that little is tokenized in vain and no file is read often."""
    start, size = 0, 64
    while start < len(order):
        units = order[start : start + size]
        yield from zip(units.tolist(), pool.take(units), strict=True)
        start, size = start + size, 4 * size
