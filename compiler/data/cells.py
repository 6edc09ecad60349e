"""Cuts delimited text into rows of cells, each row with the line that it starts on."""

from __future__ import annotations

import csv
import io
import itertools
import re
from dataclasses import dataclass
from pathlib import Path

from tensorsmith.errors import DataError


@dataclass(frozen=True, slots=True)
class Row:
    line: int
    cells: list[str]

    def cell(self, column: int | None) -> str:
        return self.cells[column] if column is not None and column < len(self.cells) else ""

    @property
    def filled(self) -> int:
        return sum(map(bool, self.cells))


class _QuoteError(Exception):
    def __init__(self, line: int) -> None:
        self.line = line


def split_rows(path: Path, content: str, delimiter: str, *, stray_quotes: bool) -> list[Row]:
    """All rows that hold something. With `stray_quotes`, a quote may be plain text, as in most TSV files."""
    try:
        rows = _quoted(content, delimiter)
    except _QuoteError as error:
        if not stray_quotes:
            raise DataError(
                f"{path}:{error.line}: a quote opens a field here and does not close it. "
                'Put the whole field in quotes, and double each quote inside it ("")'
            ) from None
        return _split(content, delimiter, quotes=False)
    if stray_quotes and any("\n" in cell and delimiter in cell for row in rows for cell in row.cells):
        # Two stray quotes look like one field that swallows the rows between them.
        literal = _split(content, delimiter, quotes=False)
        if {len(row.cells) for row in literal} <= {len(row.cells) for row in rows}:
            return literal
    return rows


def preview_rows(content: str, delimiter: str, count: int) -> list[Row]:
    """The first rows, read leniently, to judge a delimiter by."""
    return _split(content[: 1 << 20], delimiter, count=count)


def _quoted(content: str, delimiter: str) -> list[Row]:
    try:
        return _split(content, delimiter, strict=True)
    except _QuoteError:
        # Strict reading also refuses spaces after a closing quote, which mean nothing.
        tight = re.sub(rf'"[ \xa0]+(?={re.escape(delimiter)}|$)', '"', content, flags=re.MULTILINE)
        return _split(tight, delimiter, strict=True)


def _split(
    content: str, delimiter: str, *, quotes: bool = True, strict: bool = False, count: int | None = None
) -> list[Row]:
    reader = csv.reader(
        io.StringIO(content),
        delimiter=delimiter,
        quoting=csv.QUOTE_MINIMAL if quotes else csv.QUOTE_NONE,
        strict=strict,
        skipinitialspace=True,
    )
    rows = []
    line = 1
    # The module's limit on a field is below the length of a long document.
    limit = csv.field_size_limit(max(len(content), csv.field_size_limit()))
    try:
        for cells in itertools.islice(reader, count):
            row = Row(line, [cell.strip() for cell in cells])
            if row.filled:
                rows.append(row)
            line = reader.line_num + 1
    except csv.Error:
        raise _QuoteError(line) from None
    finally:
        csv.field_size_limit(limit)
    return rows
