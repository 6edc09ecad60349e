"""Writes plain data in protobuf's text format, which Triton reads a model's configuration in."""

from __future__ import annotations

from collections.abc import Iterator, Mapping

Message = Mapping[str, object]
"""A value is a message, a list of messages or of numbers, a string, a number, a truth value or a `Symbol`."""

PLAIN = frozenset(range(0x20, 0x7F)) - set(b'"\\')


class Symbol(str):
    """A value of an enumeration, which stands without quotes."""


def render(message: Message) -> str:
    """One line for each field, and for each element of a repeated message."""
    return "".join(f"{field}\n" for field in _fields(message))


def _fields(message: Message) -> Iterator[str]:
    for name, value in message.items():
        repeated = isinstance(value, list) and not (value and isinstance(value[0], int))
        for each in value if isinstance(value, list) and repeated else [value]:
            if isinstance(each, Mapping):
                yield " ".join([name, "{", *_fields(each), "}"])
            else:
                yield f"{name}: {_scalar(each)}"


def _scalar(value: object) -> str:
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, str) and not isinstance(value, Symbol):
        return '"' + "".join(chr(byte) if byte in PLAIN else f"\\{byte:03o}" for byte in value.encode()) + '"'
    return str(value)
