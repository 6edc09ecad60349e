"""Reads texts from JSON Lines: each value a string, or an object with a text and optionally a label."""

from __future__ import annotations

import json
import re
from collections.abc import Iterator
from pathlib import Path

from tensorsmith.compiler.data.records import LABEL_NAMES, TEXT_NAMES, Records, find_name
from tensorsmith.errors import DataError

_FORM = 'Write one object a line, as in {"text": "a fine film", "label": 1}'
# Brackets and commas between the values are passed over, so that one JSON array reads as its items do.
_BETWEEN = re.compile(r"[\s,\[\]\ufeff]*")
_SURROGATE = re.compile("[\ud800-\udfff]")


def read_json_lines(path: Path, content: str) -> Records:
    records = Records()
    columns: dict[tuple[str, ...], tuple[int | None, int | None]] = {}
    previous = 0
    for line, value in _values(path, content):
        place = f"{path}:{line}"
        # An object arrives as a tuple of pairs, which keeps a repeated key in sight.
        if not isinstance(value, tuple) and (line == previous or not isinstance(value, str)):
            raise DataError(f"{place}: this line is neither an object nor one string. {_FORM}")
        previous = line
        pairs = value if isinstance(value, tuple) else (("text", value),)
        keys = tuple(key for key, _ in pairs)
        if keys not in columns:
            columns[keys] = find_name(keys, TEXT_NAMES, place), find_name(keys, LABEL_NAMES, place)
        text_at, label_at = columns[keys]
        if text_at is None:
            raise DataError(f"{place}: there is no key 'text' among {list(keys[:10])}. {_FORM}")
        text = pairs[text_at][1]
        label = None if label_at is None else pairs[label_at][1]
        if not isinstance(text, str):
            raise DataError(f"{place}: {keys[text_at]!r} is not a string. {_FORM}")
        if isinstance(label, list | tuple):
            raise DataError(f"{place}: the label is not a single number or name. {_FORM}")
        if _SURROGATE.search(text):
            raise DataError(
                f"{place}: the text holds half of a surrogate pair, such as a cut emoji. Remove it"
            )
        records.add(line, text, "" if label is None else str(label))
    unused = {key for keys, used in columns.items() for index, key in enumerate(keys) if index not in used}
    if unused:
        records.notes.append(f"keys that were not used: {', '.join(map(repr, sorted(unused)[:10]))}")
    return records


def _values(path: Path, content: str) -> Iterator[tuple[int, object]]:
    decoder = json.JSONDecoder(object_pairs_hook=tuple)
    line, start, end = 1, 0, 0
    while (gap := _BETWEEN.match(content, end)) and gap.end() < len(content):
        line += content.count("\n", start, gap.end())
        start = gap.end()
        try:
            value, end = decoder.raw_decode(content, start)
        except (ValueError, RecursionError) as error:
            reason = error.msg if isinstance(error, json.JSONDecodeError) else "too deep or too long a value"
            raise DataError(f"{path}:{line}: not valid JSON ({reason}). {_FORM}") from None
        yield line, value
