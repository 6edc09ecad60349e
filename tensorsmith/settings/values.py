"""Reads one written value as the type that its key takes. A `ValueError` here reads on from the key's name."""

from __future__ import annotations

import difflib
import math
import re
import reprlib
from collections.abc import Iterable
from typing import Any, get_args

from pydantic import BeforeValidator

_SWITCH = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}
_SYNONYMS = (
    ("fp32", "float32", "f32", "float"),
    ("fp16", "float16", "f16", "half"),
    ("float64", "fp64", "double"),
    ("int64", "long"),
    ("int32", "int"),
    ("int16", "short"),
    ("int8", "i8", "qint8"),
    ("int4", "i4"),
    ("bool", "boolean"),
    ("smooth", "smoothquant"),
    ("fp8", "float8", "e4m3", "fp8_e4m3", "float8_e4m3fn"),
    ("accuracy", "acc"),
    ("perplexity", "ppl"),
    ("auc", "roc_auc", "auroc"),
)
_PREFIXES = " kmgt"
_SECONDS = {"": 1, "us": 1e-6, "ms": 1e-3, "s": 1, "sec": 1, "m": 60, "min": 60, "h": 3600, "d": 86400}


def suggest(written: str, valid: Iterable[str]) -> str:
    """A sentence that offers the valid word nearest to `written`, or nothing if none is near."""
    by_case = {word.lower(): word for word in valid}
    near = difflib.get_close_matches(written[:200].lower(), by_case, n=1, cutoff=0.5)
    return f"Did you mean {by_case[near[0]]!r}? " if near else ""


def show(value: object) -> str:
    if value is None or value == "":
        return "empty"
    if isinstance(value, dict | list):
        return "a mapping" if isinstance(value, dict) else "a list"
    brief = reprlib.Repr()
    brief.maxstring = 80
    return brief.repr(value)


def as_switch(value: object) -> bool | None:
    return _SWITCH.get(str(value).lower()) if isinstance(value, str | bool) else None


def switch(value: object) -> bool:
    if (state := as_switch(value)) is None:
        raise ValueError(f"is {show(value)}. Write true or false")
    return state


def text(value: object) -> str:
    if not isinstance(value, str) or not value or "\0" in value:
        raise ValueError(
            f"is {show(value)}. Write one name or path, in quotes if it holds brackets or a colon"
        )
    return value


def choice(literal: Any) -> BeforeValidator:
    """Takes the values of a `Literal` in any letter case, and under their usual other names."""
    valid = {str(option): option for option in get_args(literal)}

    def read(value: object) -> object:
        written = re.sub(r"^(torch|np|numpy)\.|\s|(?<=\d)\.0$", "", str(value).lower())
        for word in next((words for words in _SYNONYMS if written in words), (written,)):
            if word in valid:
                return valid[word]
        near = suggest(written, valid) if isinstance(value, str) else ""
        raise ValueError(f"cannot be {show(value)}. {near}Valid values: {', '.join(valid)}")

    return BeforeValidator(read)


def number(value: object) -> float:
    try:
        result = math.nan if isinstance(value, bool) else float(str(value).replace("\u2212", "-"))
    except ValueError:
        result = math.nan
    if not math.isfinite(result):
        raise ValueError(
            f"is {show(value)}, not a finite number. Write digits with a decimal point and no comma or unit, "
            "such as 250, 0.999 or 1e-3"
        )
    return result


def whole_number(value: object) -> int:
    result = number(value)
    # Much of the world writes a thousand as 1.000.
    if not result.is_integer() or re.fullmatch(r"\d{1,3}\.000", str(value)):
        raise ValueError(f"is {show(value)}, not a whole number. Write digits only, such as 4096")
    return int(result)


def byte_size(value: object) -> int:
    """`GB` is a power of 1000. `GiB` is a power of 1024, and so is a bare `G`, as Docker and Java read it."""
    found = re.fullmatch(r"([\d.]+(?:e\+?\d{1,2})?)\s*(?:([kmgt])(i?))?(b?)", str(value).strip().lower())
    if found is None or isinstance(value, bool) or not re.fullmatch(r"\d*\.?\d+(e.*)?", found[1][:40]):
        raise ValueError(f"is {show(value)}, not a size. Write a number and a unit, such as 512MiB or 2 GB")
    base = 1000 if found[4] and not found[3] else 1024
    return round(number(found[1]) * math.pow(base, _PREFIXES.index(found[2] or " ")))


def duration(value: object) -> float:
    """In seconds, which is also the unit of a bare number."""
    found = re.fullmatch(r"(\d{1,12}(?:\.\d{1,12})?(?:e[+-]?\d)?)\s*([a-z]*)", str(value).strip().lower())
    if found is None or found[2] not in _SECONDS:
        raise ValueError(f"is {show(value)}, not a time. Write a number and a unit, such as 250ms, 30s or 5m")
    return float(found[1]) * _SECONDS[found[2]]


def names(value: object) -> object:
    """One name stands for a list of one."""
    return ([value] if value else []) if isinstance(value, str) else value


def mapping(value: object) -> object:
    """A key with nothing under it is an empty mapping."""
    return {} if value == "" else value


def optional_section(value: object) -> object:
    """`true` turns a section on with its defaults, and `false` leaves it out."""
    state = as_switch(value)
    return value if state is None else ({} if state else None)
