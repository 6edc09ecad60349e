"""Tells from a path which form of data it holds."""

from __future__ import annotations

import os
import re
from pathlib import Path
from typing import TYPE_CHECKING

from tensorsmith.compiler.data import pictures
from tensorsmith.compiler.data.arrays import is_hidden
from tensorsmith.compiler.data.labels import Classes
from tensorsmith.compiler.data.npz import NpzPool
from tensorsmith.compiler.data.pool import Pool
from tensorsmith.errors import DataError
from tensorsmith.signature import Signature

if TYPE_CHECKING:
    from tensorsmith.compiler.export.source import Preprocessing

TEXT_SUFFIXES = (".txt", ".jsonl", ".csv", ".tsv", ".ndjson", ".json")


def open_pool(
    path: Path, signature: Signature, preprocessing: Preprocessing, *, labelled: bool
) -> tuple[Pool, list[str]]:
    """The pool, and notes on files that are no part of it. Labels are read only where `labelled`."""
    classes = Classes(preprocessing.labels)
    check_exists(path)
    if path.is_file() and path.suffix.lower() in TEXT_SUFFIXES and preprocessing.texts:
        # Text shares its decoding with recipes, whose import is too slow for commands that read only arrays.
        from tensorsmith.compiler.data.texts import TextPool

        return TextPool(path, signature, preprocessing.texts, classes, labelled=labelled), []

    files = list_files(path) if path.is_dir() else [path]
    arrays = array_files(path, files)
    images = [file for file in files if preprocessing.pictures and file.suffix.lower() in pictures.SUFFIXES]
    pool: Pool
    if arrays and images:
        raise DataError(f"{path} holds both .npz files and pictures. Keep one kind in the folder")
    if arrays:
        pool = NpzPool(arrays, signature, classes if labelled else None)
    elif images and preprocessing.pictures:
        pool = pictures.PicturePool(
            path, images, signature, preprocessing.pictures, classes if labelled else None
        )
    else:
        found = "holds no data" if path.is_dir() else "is not a form of data"
        raise DataError(f"{path} {found} that this model takes. {_forms(signature, preprocessing)}")
    return pool, unused_files(files, [*arrays, *images])


def array_files(path: Path, files: list[Path]) -> list[Path]:
    """The .npz among the `files` of `path`. An .npy that is named itself counts, so that its error says why not."""
    return [file for file in files if file.suffix.lower() in (".npz", ".npy" if file == path else ".npz")]


def check_exists(path: Path) -> None:
    if not path.is_dir() and not path.is_file():
        raise DataError(
            f"{path} {'is not a file or folder' if path.exists() else 'does not exist'}. Check the path"
        )


def unused_files(files: list[Path], used: list[Path]) -> list[str]:
    others = sorted(set(files) - set(used))
    return (
        [f"files of another kind were not used: {len(others):,}, such as {others[0].name}"] if others else []
    )


def list_files(folder: Path) -> list[Path]:
    """Every file below `folder`, with part2 before part10."""
    files: list[Path] = []
    seen: set[Path] = set()

    def fail(error: OSError) -> None:
        raise error

    for parent, folders, names in os.walk(folder, onerror=fail, followlinks=True):
        # A link may lead back to a folder above it.
        if (real := Path(parent).resolve()) in seen:
            folders.clear()
            continue
        seen.add(real)
        folders[:] = sorted(name for name in folders if not is_hidden(name))
        files += [Path(parent, name) for name in names if not is_hidden(name)]
    return sorted(files, key=lambda file: (_natural(file.relative_to(folder).as_posix()), file))


def _natural(name: str) -> list[int | str]:
    return [
        int(part) if index % 2 else part for index, part in enumerate(re.split(r"([0-9]+)", name.casefold()))
    ]


def _forms(signature: Signature, preprocessing: Preprocessing) -> str:
    arrays = (
        f"an .npz with the arrays {', '.join(spec.name for spec in signature.inputs)}, or a folder of those"
    )
    if preprocessing.texts:
        return f"Give one .txt, .jsonl, .csv or .tsv file; or {arrays}"
    if preprocessing.pictures:
        return f"Give a folder of pictures ({', '.join(pictures.SUFFIXES)}); or {arrays}"
    return (
        f"Give {arrays}. Texts and pictures need a Hugging Face model with its tokenizer or image processor"
    )
