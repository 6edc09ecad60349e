"""Works out which rows of a table are its title and header, and which columns hold the text and the label."""

from __future__ import annotations

import difflib
import re
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

from tensorsmith.compiler.data.cells import Row
from tensorsmith.compiler.data.labels import Classes
from tensorsmith.compiler.data.records import LABEL_NAMES, TEXT_NAMES, find_name, fold_name
from tensorsmith.errors import DataError

MAX_TITLE_ROWS = 10
_JUDGED_ROWS = 200
_NUMBER = re.compile(r"[-+]?\d+([.,]\d*)?([eE][-+]?\d+)?")
_ADD_HEADER = "Add a header row that names the columns 'text' and, optionally, 'label'"


@dataclass(frozen=True)
class Layout:
    titles: list[Row]
    header: Row | None
    body: list[Row]
    width: int
    text: int
    label: int | None


def find_header(rows: list[Row], classes: Classes) -> int | None:
    """The index of the row that names a text or label column, if only titles stand above it."""
    for index, row in enumerate(rows[: MAX_TITLE_ROWS + 1]):
        names = [fold_name(cell) for cell in row.cells]
        text, label = (any(name in wanted for name in names) for wanted in (TEXT_NAMES, LABEL_NAMES))
        if text and label:
            return index
        if (text or label) and not any(_is_value(cell, classes) for cell in row.cells):
            # A short text can be one of these words, so a lone name needs narrower rows above it.
            narrower = all(above.filled < row.filled for above in rows[:index])
            if narrower and (row.filled > 1 or all(len(below.cells) <= len(names) for below in rows[1:2])):
                return index
            if names == [TEXT_NAMES[0]] and all(above.filled == 1 for above in rows[:index]):
                return index
    return None


def count_labelled(rows: list[Row], classes: Classes) -> int:
    """How many rows hold a number or a class's name beside something else."""
    return sum(row.filled > 1 and any(_is_value(cell, classes) for cell in row.cells) for row in rows)


def find_layout(path: Path, rows: list[Row], classes: Classes) -> Layout:
    at = find_header(rows, classes)
    return _by_content(path, rows, classes) if at is None else _by_header(path, rows, at, classes)


def _by_header(path: Path, rows: list[Row], at: int, classes: Classes) -> Layout:
    header, body = rows[at], rows[at + 1 :]
    place = f"{path}:{header.line}"
    text = find_name(header.cells, TEXT_NAMES, place)
    label = find_name(header.cells, LABEL_NAMES, place)
    if text is None:
        others = [column for column in range(len(header.cells)) if column != label]
        wordy = [column for column in others if _holds_words(_column(body, column), classes)]
        if len(wordy) != 1:
            raise DataError(
                f"{place}: it is unclear which of the columns {header.cells[:10]} holds the text. "
                "Name one of them 'text'"
            )
        (text,) = wordy
    for row in rows[:at]:
        if row.filled == header.filled and row.cell(text) and classes.knows(row.cell(label)):
            raise DataError(
                f"{path}:{row.line}: this looks like data, but the header is below it on line {header.line}. "
                "Put the header first"
            )
    return Layout(rows[:at], header, body, len(header.cells), text, label)


def _by_content(path: Path, rows: list[Row], classes: Classes) -> Layout:
    widths = Counter(len(row.cells) for row in rows[:_JUDGED_ROWS])
    width = max(widths, key=lambda width: (widths[width], width))
    columns = [_column(rows, column) for column in range(width)]
    wordy = [column for column, cells in enumerate(columns) if _holds_words(cells, classes)]
    valued = [
        column
        for column, cells in enumerate(columns)
        if cells and column not in wordy and not _counts_rows(cells, classes)
    ]
    if width == 1:
        return Layout([], None, rows, 1, 0, None)
    if len(wordy) != 1 or len(valued) > 1:
        line = next(row.line for row in rows if len(row.cells) == width)
        raise DataError(
            f"{path}:{line}: there is no header, and it is unclear which of the {width} columns hold the text "
            f"and the label. {_ADD_HEADER}; or save plain texts as .txt, one a line"
        )
    label = valued[0] if valued else None
    start = 0
    # A title is a lone cell. Only empty rows tell it from a text whose label was forgotten.
    while label is not None and start < min(MAX_TITLE_ROWS, len(rows) - 1) and rows[start].filled == 1:
        start += 1
    header = rows[start] if _names_columns(rows[start], wordy[0], label, classes) else None
    if header is None and start and rows[start].line == rows[start - 1].line + 1:
        start = 0
    return Layout(rows[:start], header, rows[start + (header is not None) :], width, wordy[0], label)


def _names_columns(row: Row, text: int, label: int | None, classes: Classes) -> bool:
    """Whether a first row is a header with names of its own, rather than data with a misspelt label."""
    if row.filled < 2:
        return False
    if any(_is_value(cell, classes) or len(cell.split()) > 3 for cell in row.cells):
        return False
    names = [name.lower() for name in classes.names]
    return len(row.cell(text).split()) < 3 and not difflib.get_close_matches(
        row.cell(label).lower(), names, cutoff=0.8
    )


def _column(rows: list[Row], column: int) -> list[str]:
    return [cell for row in rows[:_JUDGED_ROWS] if len(row.cells) > 1 and (cell := row.cell(column))]


def _is_value(cell: str, classes: Classes) -> bool:
    return len(cell) < 200 and (classes.knows(cell) or _NUMBER.fullmatch(cell) is not None)


def _holds_words(cells: list[str], classes: Classes) -> bool:
    return 2 * sum(_is_value(cell, classes) for cell in cells) < len(cells)


def _counts_rows(cells: list[str], classes: Classes) -> bool:
    """Whether a column is an index or an id: numbers that never repeat, and that are not all classes."""
    numbers = [cell for cell in cells if _NUMBER.fullmatch(cell)]
    if len(numbers) < 3 or len(set(numbers)) < len(numbers):
        return False
    return not (classes.names and all(classes.knows(number) for number in numbers))
