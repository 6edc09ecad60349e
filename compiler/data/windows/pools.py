"""The forms of a decoder's data, each as numbered units that become windows only once they are chosen."""

from __future__ import annotations

import abc
import itertools
import math
import re
from collections.abc import Iterator, Mapping
from pathlib import Path

import numpy as np
from tokenizers import Tokenizer

from tensorsmith.compiler.data.arrays import read_arrays, read_headers
from tensorsmith.compiler.data.labels import Classes
from tensorsmith.compiler.data.opening import (
    TEXT_SUFFIXES,
    array_files,
    check_exists,
    list_files,
    unused_files,
)
from tensorsmith.compiler.data.pool import conform
from tensorsmith.compiler.data.texts import read_records, read_text
from tensorsmith.decoder import INPUT_IDS, TOKENIZER
from tensorsmith.errors import DataError
from tensorsmith.signature import Array, Signature, TensorSpec

MASK = "attention_mask"
WHOLE_CHARACTERS = 1 << 20
"""A longer text is cut by characters, and only the chosen pieces are tokenized."""
MOST_CHARACTERS_A_TOKEN = 32
_ARRAYS = f"an .npz with {INPUT_IDS} and optionally {MASK}, or a folder of those"
_SPACE = re.compile(r"\s")


class Encoder:
    """The model's tokenizer, with the tokens that it puts before a text kept apart."""

    def __init__(self, content: bytes) -> None:
        self._tokenizer = Tokenizer.from_str(content.decode())
        self._tokenizer.no_truncation()
        self._tokenizer.no_padding()
        word = self._tokenizer.encode("a")
        own = [index for index, sequence in enumerate(word.sequence_ids) if sequence is not None]
        self.start: list[int] = word.ids[: own[0] if own else 1]

    def __call__(self, text: str) -> list[int]:
        ids: list[int] = self._tokenizer.encode(text, add_special_tokens=False).ids
        return ids

    def started(self, ids: list[int]) -> Array:
        """`ids` after the start tokens, unless the text spelt them out itself."""
        return np.array(ids if ids[: len(self.start)] == self.start else self.start + ids, np.int64)


class WindowPool(abc.ABC):
    count: int
    files: list[Path]
    notes: list[str]
    noun = "windows"

    @abc.abstractmethod
    def take(self, units: Array) -> list[Array]:
        """The ids of each of `units`, in their order. A text may be longer than a window, and padding empty."""

    def stream(self) -> Iterator[Array]:
        """Every unit in order, with none of its tokens cut off."""
        for unit in range(self.count):
            yield from self.take(np.array([unit]))


def open_windows(
    path: Path, text_files: Mapping[str, bytes], vocabulary: int, width: int, *, shared: bool
) -> WindowPool:
    """Windows hold at most `width` tokens. A `shared` text that fits in one is cut in two."""
    check_exists(path)
    if path.is_file() and path.suffix.lower() in TEXT_SUFFIXES:
        if TOKENIZER not in text_files:
            raise DataError(f"{path} is text, and the model has no tokenizer. Give {_ARRAYS}")
        encoder = Encoder(text_files[TOKENIZER])
        if path.suffix.lower() == ".txt":
            return _Prose(path, encoder, width, shared=shared)
        return _Texts(path, encoder, width)
    files = list_files(path) if path.is_dir() else [path]
    arrays = array_files(path, files)
    if not arrays:
        found = "holds no data" if path.is_dir() else "is not a form of data"
        raise DataError(
            f"{path} {found} that a decoder takes. Give one .txt, .jsonl, .csv or .tsv file; or {_ARRAYS}"
        )
    return _Arrays(arrays, vocabulary, width, unused_files(files, arrays))


class _Prose(WindowPool):
    """One running text."""

    def __init__(self, path: Path, encoder: Encoder, width: int, *, shared: bool) -> None:
        self.files, self._encoder = [path], encoder
        self._text, self.notes = read_text(path)
        if not self._text or self._text.isspace():
            raise DataError(f"{path} has no text. Add some")
        self._width = max(1, width - len(encoder.start))
        self._ids = encoder(self._text) if len(self._text) <= WHOLE_CHARACTERS else None
        if self._ids is not None:
            if shared:
                self._width = max(1, min(self._width, -(-len(self._ids) // 2)))
            self.count = -(-len(self._ids) // self._width)
        else:
            spots = [self._text[at : at + 4096] for at in range(0, len(self._text), len(self._text) // 16)]
            characters = sum(map(len, spots)) / max(1, sum(len(encoder(spot)) for spot in spots))
            # With a quarter to spare, nearly every piece fills its window.
            self._piece = math.ceil(1.25 * min(characters, MOST_CHARACTERS_A_TOKEN) * self._width)
            self.count = -(-len(self._text) // self._piece)

    def take(self, units: Array) -> list[Array]:
        return [self._encoder.started(self._tokens(unit)) for unit in units.tolist()]

    def stream(self) -> Iterator[Array]:
        if self._ids is not None:
            yield from super().stream()
            return
        for unit in range(self.count):
            yield self._encoder.started(self._encoder(self._text[self._edge(unit) : self._edge(unit + 1)]))

    def _tokens(self, unit: int) -> list[int]:
        if self._ids is not None:
            return self._ids[unit * self._width : (unit + 1) * self._width]
        return self._encoder(self._text[self._edge(unit) : self._edge(unit + 1)])[: self._width]

    def _edge(self, unit: int) -> int:
        """Where a piece begins: between two words, if they are near."""
        at = unit * self._piece
        space = _SPACE.search(self._text, at, at + self._piece // 8) if unit else None
        return space.start() if space else at


class _Texts(WindowPool):
    """A text a row."""

    noun = "texts"

    def __init__(self, path: Path, encoder: Encoder, width: int) -> None:
        records = read_records(path, Classes({}))
        self.files, self.count, self.notes = [path], len(records.texts), records.notes
        if any(records.labels):
            self.notes.append("the labels were not used, because a decoder predicts its text")
        self._texts, self._encoder = records.texts, encoder
        self._characters = MOST_CHARACTERS_A_TOKEN * width

    def take(self, units: Array) -> list[Array]:
        return [self._encoder.started(self._encoder(self._texts[unit][: self._characters])) for unit in units]

    def stream(self) -> Iterator[Array]:
        return (self._encoder.started(self._encoder(text)) for text in self._texts)


class _Arrays(WindowPool):
    """Rows of ids, each cut into windows. It holds one file in memory at a time."""

    def __init__(self, files: list[Path], vocabulary: int, width: int, notes: list[str]) -> None:
        self.files, self.notes, self._width = files, notes, width
        spec = TensorSpec(INPUT_IDS, "int64", ("batch", "sequence"), id_range=(0, vocabulary - 1))
        self._signature = Signature((spec,), (), {})
        counts, unused = [], set()
        for file in files:
            headers = read_headers(file)
            if INPUT_IDS not in headers:
                raise DataError(
                    f"{file} has no array {INPUT_IDS!r}, only {list(headers)[:10]}. Give {_ARRAYS}"
                )
            shape = headers[INPUT_IDS].shape
            if len(shape) not in (1, 2) or 0 in shape:
                raise DataError(
                    f"{file}: {INPUT_IDS!r} has the shape {list(shape)}. Save [rows, tokens] or [tokens], not empty"
                )
            if MASK in headers and headers[MASK].shape != shape:
                raise DataError(
                    f"{file}: {MASK!r} has the shape {list(headers[MASK].shape)}. Give it that of {INPUT_IDS!r}, "
                    f"{list(shape)}"
                )
            counts.append(math.prod(shape[:-1]) * -(-shape[-1] // width))
            unused |= set(headers) - {INPUT_IDS, MASK}
        self.notes += [
            f"the array {name!r} is no input of the model and was not used" for name in sorted(unused)
        ]
        self._starts = np.cumsum([0, *counts])
        self.count = int(self._starts[-1])

    def take(self, units: Array) -> list[Array]:
        owners = np.searchsorted(self._starts, units, side="right") - 1
        windows = {}
        for owner in np.unique(owners):
            ids, mask = self._read(self.files[owner])
            for unit in units[owners == owner]:
                row, part = divmod(unit - self._starts[owner], -(-ids.shape[1] // self._width))
                windows[unit] = ids[row][mask[row]][part * self._width : (part + 1) * self._width].copy()
        return [windows[unit] for unit in units]

    def stream(self) -> Iterator[Array]:
        for start, stop in itertools.pairwise(self._starts):
            yield from self.take(np.arange(start, stop))

    def _read(self, file: Path) -> tuple[Array, Array]:
        arrays = read_arrays(file)
        ids = np.atleast_2d(arrays[INPUT_IDS])
        mask = np.atleast_2d(arrays.get(MASK, np.ones(ids.shape, bool)))
        if mask.dtype.kind not in "biuf" or not ((mask == 0) | (mask == 1)).all():
            raise DataError(
                f"{file}: {MASK!r} holds other values than 0 and 1. Write 1 for a token, 0 for padding"
            )
        # Padding is often no token of the model, such as -100.
        ids = np.where(mask, ids, np.zeros((), ids.dtype))
        return conform(file, self._signature, {INPUT_IDS: ids})[INPUT_IDS], mask.astype(bool)
