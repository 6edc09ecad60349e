"""Reads rates, times and memory with their units. A `ValueError` here reads on from the key's name."""

from __future__ import annotations

import re
from collections.abc import Mapping

from tensorsmith.settings.values import byte_size, show

_NUMBER = r"(\d{1,20}(?:\.\d{1,20})?(?:[eE][+-]?\d{1,2})?)\s*(\S*)"
_PREFIXES = {"": 1.0, "k": 1e3, "K": 1e3, "M": 1e6, "G": 1e9, "T": 1e12, "P": 1e15}
_BINARY = {"Ki": 2.0**10, "Mi": 2.0**20, "Gi": 2.0**30, "Ti": 2.0**40}
_BANDWIDTHS = {
    prefix + unit: factor * size
    for prefix, factor in (_PREFIXES | _BINARY).items()
    for unit, size in {"B/s": 1, "Bps": 1, "bit/s": 1 / 8, "b/s": 1 / 8, "bps": 1 / 8}.items()
}
_RATES = {
    prefix + unit: factor
    for prefix, factor in _PREFIXES.items()
    for unit in ("FLOPS", "FLOP/s", "FLOPs", "flops", "OPS", "")
    if prefix + unit
}
_TIMES = {"s": 1.0, "ms": 1e-3, "us": 1e-6, "\u00b5s": 1e-6, "\u03bcs": 1e-6, "ns": 1e-9}


def bandwidth(value: object) -> float:
    """In bytes a second."""
    return _read(value, _BANDWIDTHS, "bandwidth", "100GB/s or 25Gbit/s")


def arithmetic(value: object) -> float:
    """In operations a second."""
    return _read(value, _RATES, "rate", "500GFLOPS or 300TFLOPS")


def duration(value: object) -> float:
    """In seconds."""
    return _read(value, _TIMES, "time", "5us or 0.1ms")


def memory(value: object) -> int:
    if (size := byte_size(value)) < 1 << 20:
        raise ValueError(f"is {show(value)}, which is under 1 MiB. Write a number and a unit, such as 80GB")
    return size


def _read(value: object, units: Mapping[str, float], what: str, examples: str) -> float:
    found = re.fullmatch(_NUMBER, str(value).strip())
    if found is None or found[2] not in units or float(found[1]) == 0:
        raise ValueError(
            f"is {show(value)}, not a {what}. Write a number above 0 and a unit, such as {examples}"
        )
    return float(found[1]) * units[found[2]]
