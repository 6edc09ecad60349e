"""What a request says besides its tensors: its parameters, and the outputs that it wants."""

from __future__ import annotations

import reprlib
from collections.abc import Collection, Mapping
from typing import Any

from tensorsmith.errors import InputError
from tensorsmith.serving.calls import Call

LONGEST_TEXT = 256
LABELS = ("user", "scene", "region", "feature_version")
"""Parameters that are fields of `Call`, and may be integers."""
PARAMETERS = frozenset({"adapter", "timeout", "binary_data_output", *LABELS})


def read_object(value: Any, what: str, keys: Collection[str]) -> Mapping[str, Any]:
    """null stands for an empty one. Whatever is not honoured is refused."""
    if value is None:
        return {}
    if type(value) is not dict:
        raise InputError(f"{what} is {reprlib.repr(value)}. Expected an object")
    for key in value:
        if key not in keys:
            raise InputError(
                f"{reprlib.repr(key)} in {what} is not supported. Leave it out: this server takes "
                f"{', '.join(sorted(keys)) or 'nothing there'}"
            )
    return value


def read_list(value: Any, what: str) -> list[Any]:
    if value is None:
        return []
    if type(value) is not list:
        raise InputError(f"{what} is {reprlib.repr(value)}. Expected a list")
    return value


def read_text(value: Any, what: str) -> str | None:
    if value is None or (type(value) is str and len(value) <= LONGEST_TEXT):
        return value
    raise InputError(
        f"{what} is {reprlib.repr(value)}. Expected a string of at most {LONGEST_TEXT} characters"
    )


def read_switch(given: Mapping[str, Any], key: str, default: bool) -> bool:
    if (value := given.get(key)) is None:
        return default
    if type(value) is not bool:
        raise InputError(f"{key} is {reprlib.repr(value)}. Expected true or false")
    return value


def read_parameters(value: Any, call: Call, start: float) -> bool:
    """Fills `call` in, and says whether outputs are binary by default. The request arrived at `start`."""
    given = read_object(value, "parameters", PARAMETERS)
    call.adapter = read_text(given.get("adapter"), "parameters.adapter")
    for key in LABELS:
        if (label := given.get(key)) is not None:
            setattr(call, key, str(label) if type(label) is int else read_text(label, f"parameters.{key}"))
    if (timeout := given.get("timeout")) is not None:
        if type(timeout) is not int or timeout < 0:
            raise InputError(
                f"parameters.timeout is {reprlib.repr(timeout)}. Expected a whole number of microseconds"
            )
        if timeout:
            call.deadline = min(call.deadline, start + timeout / 1e6)
    return read_switch(given, "binary_data_output", default=False)


def read_outputs(value: Any, names: Collection[str], *, binary: bool) -> dict[str, bool]:
    """Those wanted, in order, and whether each is binary. An empty list asks for all."""
    wanted: dict[str, bool] = {}
    for entry in read_list(value, "outputs"):
        name = read_object(entry, "an output", ("name", "parameters")).get("name")
        if type(name) is not str or name not in names:
            raise InputError(f"unknown output {reprlib.repr(name)}. The model gives {', '.join(names)}")
        if name in wanted:
            raise InputError(f"output {name!r} is asked for twice. Name it once")
        options = read_object(entry.get("parameters"), f"the parameters of output {name!r}", ("binary_data",))
        wanted[name] = read_switch(options, "binary_data", binary)
    return wanted or dict.fromkeys(names, binary)
