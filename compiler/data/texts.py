"""Data in a text file, tokenized into padded batches."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import numpy as np

from tensorsmith.compiler.data.json_lines import read_json_lines
from tensorsmith.compiler.data.labels import Classes
from tensorsmith.compiler.data.pool import Pool, Taken, batch_limits, conform, runs, single_rows
from tensorsmith.compiler.data.records import Records
from tensorsmith.compiler.data.tables import has_tabbed_header, read_table
from tensorsmith.errors import DataError
from tensorsmith.hashing import hash_file
from tensorsmith.settings.decoding import GUESSED_ENCODING, NotTextError, decode_text
from tensorsmith.signature import Array, Batch, Signature
from tensorsmith.units import format_bytes

MAX_BYTES = 512 << 20


class TextPool(Pool):
    noun = "texts"
    validation_rows = 2048

    def __init__(
        self,
        path: Path,
        signature: Signature,
        tokenize: Callable[[Sequence[str], int], Batch],
        classes: Classes,
        *,
        labelled: bool,
    ) -> None:
        self._path = path
        self._signature = signature
        self._tokenize = tokenize

        records = read_records(path, classes)
        self._texts, self._notes = records.texts, records.notes
        self.sizes = single_rows(len(self._texts))

        self._labels: Array | None = None
        labels = records.labels
        if labelled and any(labels):
            if classes.names or any(map(classes.knows, set(labels))):
                self._labels = classes.read(labels, lambda row: f"{path}:{records.lines[row]}")
            if self._labels is None:
                self._notes.append("the labels were not used, because none of them is a class of the model")

    def take(self, units: Array) -> Taken:
        groups = list(runs(units, batch_limits(self._signature).opt))
        notes: list[str] = []
        batches = list(self._batches(groups, notes))
        labels = None if self._labels is None else [self._labels[group] for group in groups]
        return Taken(batches, labels, {self._path: hash_file(self._path)}, notes)

    def stream(self, notes: list[str]) -> Iterator[Batch]:
        groups = runs(np.arange(len(self._texts)), batch_limits(self._signature).opt)
        return self._batches(list(groups), notes)

    def _batches(self, groups: list[Array], notes: list[str]) -> Iterator[Batch]:
        longest = _longest(self._signature)
        cut = 0
        for group in groups:
            texts = [self._texts[row] for row in group]
            batch = conform(self._path, self._signature, self._tokenize(texts, longest))
            yield batch
            if (mask := batch.get("attention_mask")) is not None and mask.shape[-1] >= longest:
                # Only one more token tells a text that was cut from one that just fits.
                cut += int(np.sum(self._tokenize(texts, longest + 1)["attention_mask"].sum(-1) > longest))
        notes += self._notes
        if cut:
            notes.append(f"texts cut to {longest:,} tokens: {cut:,} of {sum(map(len, groups)):,}")


def read_text(path: Path) -> tuple[str, list[str]]:
    """The file's text, and a note if its encoding was guessed."""
    if (size := path.stat().st_size) > MAX_BYTES:
        raise DataError(
            f"{path} is {format_bytes(size)}, over the limit of {format_bytes(MAX_BYTES)} for a text file. "
            "Keep a sample of its rows: a few thousand are enough"
        )
    try:
        content, encoding = decode_text(path.read_bytes())
    except NotTextError as error:
        raise DataError(f"{path}:{error.line}: {error}") from None
    guessed = encoding == GUESSED_ENCODING
    return content, [f"the file is not UTF-8 and was read as {encoding}"] if guessed else []


def read_records(path: Path, classes: Classes) -> Records:
    """The rows that have a text, of which there is at least one."""
    content, notes = read_text(path)
    suffix = path.suffix.lower()
    if suffix in (".jsonl", ".ndjson", ".json"):
        records = read_json_lines(path, content)
    elif suffix != ".txt" or has_tabbed_header(content, classes):
        records = read_table(path, content, classes)
    else:
        records = Records()
        for line, text in enumerate(content.split("\n"), 1):
            if text.strip():
                records.add(line, text)
    kept = Records(notes=records.notes + notes)
    for row in zip(records.lines, records.texts, records.labels, strict=True):
        if row[1]:
            kept.add(*row)
    if not kept.texts:
        raise DataError(f"{path} has no rows of text. Add at least one")
    if skipped := len(records.texts) - len(kept.texts):
        first = records.lines[records.texts.index("")]
        kept.notes.append(f"rows without a text were skipped: {skipped:,}, the first on line {first}")
    return kept


def _longest(signature: Signature) -> int:
    """The most tokens in a row: the limit of the last axis of the ids."""
    spec = next((spec for spec in signature.inputs if spec.name == "input_ids"), signature.inputs[0])
    axis = spec.shape[-1]
    return axis if isinstance(axis, int) else signature.axes[axis].max
