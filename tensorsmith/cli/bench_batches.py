"""Where `bench` takes its batches from. A tiered table's cache would hold all the rows of any that it replayed."""

from __future__ import annotations

import itertools
import threading
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path

import numpy as np

from tensorsmith.artifact.manifest import Manifest
from tensorsmith.cli.running import read_batch
from tensorsmith.compiler.data.opening import array_files, check_exists, list_files
from tensorsmith.errors import DataError
from tensorsmith.signature import Batch, Signature
from tensorsmith.synthetic import synthetic_batch


class Feed:
    """Hands each batch to one of any number of callers."""

    def __init__(self, batches: Iterator[Batch], origin: str) -> None:
        self.origin = origin
        self.first = next(batches)
        self.ran_out = False
        self._batches = itertools.chain([self.first], batches)
        self._lock = threading.Lock()

    def take(self) -> Batch | None:
        with self._lock:
            batch = next(self._batches, None)
            self.ran_out = batch is None
            return batch


def fresh_batches(signature: Signature, sizes: Mapping[str, int]) -> Iterator[Batch]:
    return (synthetic_batch(signature, sizes, seed, one_run=True) for seed in itertools.count())


def data_batches(
    path: Path, manifest: Manifest, rows: int | None, note: Callable[[str], None], *, once: bool
) -> Iterator[Batch]:
    """In the order of the files and their rows, `rows` at a time where a batch may be cut. One file is in memory."""
    check_exists(path)
    found = list_files(path) if path.is_dir() else [path]
    if not (files := array_files(path, found)):
        raise DataError(f"{path} holds no .npz. Give one with an array for each input, or a folder of them")
    if others := len(found) - len(files):
        note(f"Files of another kind in {path} are not used: {others:,}")
    signature, last = manifest.signature, dict[Path, Batch]()
    empty: set[Path] = set()
    for file in files if once else itertools.cycle(files):
        last = {file: last.get(file) or read_batch(file, manifest)}
        if not (count := signature.count_rows(batch := last[file])):
            # A log may have a quiet hour.
            empty.add(file)
            if len(empty) == len(files):
                raise DataError(f"{path} has no rows. Give data with at least one")
        elif rows is None or count <= rows or not signature.independent_rows:
            yield batch
        else:
            for start in range(0, count, rows):
                yield signature.take_rows(batch, np.arange(start, min(count, start + rows)))
