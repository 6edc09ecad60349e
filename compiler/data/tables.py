"""Reads texts and labels from a CSV or TSV file, with or without a header, whatever its delimiter."""

from __future__ import annotations

import re
from pathlib import Path

from tensorsmith.compiler.data.cells import preview_rows, split_rows
from tensorsmith.compiler.data.columns import Layout, count_labelled, find_header, find_layout
from tensorsmith.compiler.data.labels import Classes
from tensorsmith.compiler.data.records import Records
from tensorsmith.errors import DataError

_DELIMITERS = ",;\t|"
_NO_DELIMITER = "\x1f"
_PREVIEW_ROWS = 200


def read_table(path: Path, content: str, classes: Classes) -> Records:
    usual = "," if path.suffix.lower() == ".csv" else "\t"
    # Excel's way of naming the delimiter. Its line stays, empty, so that line numbers hold.
    if declared := re.match(r'"?sep=([,;\t|])"?[,;\t|]*(?=\n)', content, re.IGNORECASE):
        delimiter, content = declared[1], content[declared.end() :]
    else:
        delimiter = _find_delimiter(content, usual, classes)
    rows = split_rows(path, content, delimiter, stray_quotes=delimiter in ("\t", _NO_DELIMITER))
    if not rows:
        return Records()
    layout = find_layout(path, rows, classes)

    records = Records(notes=_notes(layout))
    for row in layout.body:
        if layout.header is not None and row.cells == layout.header.cells:
            records.notes.append(f"the header stands again on line {row.line}, which was skipped")
        elif any(row.cells[layout.width :]):
            raise DataError(
                f"{path}:{row.line}: this row has {len(row.cells)} fields, and the table has {layout.width}. "
                f"Put a text that holds {delimiter!r} in double quotes, or save plain texts as .txt, one a line"
            )
        else:
            records.add(row.line, row.cell(layout.text), row.cell(layout.label))
    return records


def has_tabbed_header(content: str, classes: Classes) -> bool:
    """Whether a .txt file is a table, which is what a spreadsheet saves under that extension."""
    rows = preview_rows(content, "\t", 1)
    return find_header(rows, classes) == 0 and rows[0].filled > 1


def _find_delimiter(content: str, usual: str, classes: Classes) -> str:
    """The one that splits a header; failing that, the one that sets labels apart in most rows."""
    previews = {
        delimiter: preview_rows(content, delimiter, _PREVIEW_ROWS) for delimiter in usual + _DELIMITERS
    }
    headers = {
        delimiter: rows[at]
        for delimiter, rows in previews.items()
        if (at := find_header(rows, classes)) is not None
    }
    if headers:
        best = max(headers, key=lambda delimiter: (headers[delimiter].filled, len(headers[delimiter].cells)))
        # In a table of one column, a comma can only be part of the text.
        return best if len(headers[best].cells) > 1 else _NO_DELIMITER
    shares = {
        delimiter: count_labelled(rows, classes) / max(1, len(rows)) for delimiter, rows in previews.items()
    }
    # In "good;1,0" and "good\t1,0" the comma is a decimal one.
    best = max(shares, key=lambda delimiter: (shares[delimiter], delimiter != ","))
    return best if shares[best] >= 0.5 else usual


def _notes(layout: Layout) -> list[str]:
    notes = [f"line {row.line} was taken for a title and skipped" for row in layout.titles]
    if layout.header is None:
        names = [
            str(column + 1) if any(row.cell(column) for row in layout.body) else ""
            for column in range(layout.width)
        ]
    else:
        names = [repr(name) if name else "" for name in layout.header.cells]
        if [layout.header.cell(column).lower() for column in (layout.text, layout.label)] not in (
            ["text", "label"],
            ["text", ""],
        ):
            label = "" if layout.label is None else f" and labels from {layout.header.cell(layout.label)!r}"
            notes.append(
                f"line {layout.header.line} is the header: texts come from {layout.header.cell(layout.text)!r}{label}"
            )
    unused = [name for column, name in enumerate(names) if name and column not in (layout.text, layout.label)]
    if unused:
        notes.append(f"columns that were not used: {', '.join(unused[:10])}")
    return notes
