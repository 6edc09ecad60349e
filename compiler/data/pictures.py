"""Data in picture files. Where they stand in folders named after the model's classes, those are the labels."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from pathlib import Path

from tensorsmith.compiler.data.labels import Classes
from tensorsmith.compiler.data.pool import Pool, Taken, batch_limits, conform, runs, single_rows
from tensorsmith.errors import DataError
from tensorsmith.hashing import hash_file, hash_json
from tensorsmith.signature import Array, Batch, Signature

SUFFIXES = (".jpg", ".jpeg", ".png", ".bmp", ".gif", ".webp", ".tif", ".tiff", ".ppm", ".pgm")


class PicturePool(Pool):
    noun = "pictures"
    validation_rows = 256

    def __init__(
        self,
        root: Path,
        paths: list[Path],
        signature: Signature,
        prepare: Callable[[Sequence[Path]], Batch],
        classes: Classes | None,
    ) -> None:
        self._root = root
        self._paths = paths
        self._signature = signature
        self._prepare = prepare
        self.sizes = single_rows(len(paths))
        self._labels: Array | None = None
        self._notes: list[str] = []

        folders = [path.parent.name if root in path.parent.parents else "" for path in paths]
        if classes is not None and any(folders):
            stray = next((row for row, folder in enumerate(folders) if not classes.knows(folder)), None)
            if stray is None:
                self._labels = classes.read(folders, lambda row: str(paths[row].parent))
            else:
                self._notes.append(
                    f"the pictures have no labels, because {paths[stray].relative_to(root).as_posix()} "
                    "is not in a folder named after one of the model's classes"
                )

    def take(self, units: Array) -> Taken:
        groups = list(runs(units, batch_limits(self._signature).opt))
        batches = [self._batch([self._paths[row] for row in group]) for group in groups]
        labels = None if self._labels is None else [self._labels[group] for group in groups]
        taken = [self._paths[row] for row in units]
        digest = hash_json({path.relative_to(self._root).as_posix(): hash_file(path) for path in taken})
        return Taken(batches, labels, {self._root: digest}, self._notes)

    def _batch(self, paths: list[Path]) -> Batch:
        try:
            arrays = self._prepare(paths)
        except (OSError, ValueError) as error:
            if len(paths) == 1:
                raise DataError(
                    f"{paths[0]} cannot be read as a picture ({error}). Remove or replace it"
                ) from None
            # One at a time, the picture at fault gets named.
            for path in paths:
                self._batch([path])
            raise DataError(
                f"{self._root}: the pictures do not make one batch ({error}). Resize them to one size"
            ) from None
        return conform(self._root, self._signature, arrays)
