"""Turns the bytes of a text file into text, whichever editor or spreadsheet saved it."""

from __future__ import annotations

import codecs

# UTF-32 comes first, because its little-endian mark starts with UTF-16's.
_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
    (codecs.BOM_UTF8, "utf-8"),
)
GUESSED_ENCODING = "Windows-1252"


class NotTextError(ValueError):
    """The bytes are not text in any encoding that we read. The caller knows which file they came from."""

    def __init__(self, cause: str, line: int) -> None:
        super().__init__(f"{cause}. Save it as UTF-8 text")
        self.line = line


def decode_text(content: bytes) -> tuple[str, str]:
    """The text, with `\\n` for every line ending, and the encoding that it was read in."""
    encoding = _detect(content)
    try:
        text = content.decode(encoding)
    except UnicodeDecodeError as error:
        line = content[: error.start].decode(encoding, "replace").count("\n") + 1
        raise NotTextError(f"the file is damaged or is not text: it is not valid {encoding}", line) from None
    if "\0" in text:
        line = text.count("\n", 0, text.index("\0")) + 1
        raise NotTextError("the file is not text: it holds a zero byte", line)
    # DOS programs end a file with Ctrl-Z.
    text = text.lstrip("\ufeff").removesuffix("\x1a")
    return text.replace("\r\r\n", "\n").replace("\r\n", "\n").replace("\r", "\n"), encoding


def _detect(content: bytes) -> str:
    for mark, encoding in _MARKS:
        if content.startswith(mark):
            return encoding
    start = content[:4096]
    even, odd = start[0::2].count(0), start[1::2].count(0)
    if max(even, odd) > len(start) // 4 and min(even, odd) <= len(start) // 64:
        return "utf-16-le" if odd > even else "utf-16-be"
    try:
        content.decode("utf-8")
    except UnicodeDecodeError:
        # Several bytes that make one valid character are no accident: such a file is damaged UTF-8.
        valid = content.decode("utf-8", "ignore")
        accented = len(valid) - len(valid.encode("ascii", "ignore"))
        if accented < len(content) - len(valid.encode()):
            return GUESSED_ENCODING
    return "utf-8"
