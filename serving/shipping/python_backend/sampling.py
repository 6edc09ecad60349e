"""Reads sampling parameters as Triton's vLLM backend names them, into the arguments of `Engine.stream`."""

from __future__ import annotations

import json
import reprlib
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from tensorsmith.errors import InputError
from tensorsmith.runtime.decoding import arguments

DEFAULTS = {"max_new_tokens": 16, "temperature": 1.0}
"""vLLM's."""
NUMBERS = {name: name for name in ("temperature", "top_k", "top_p", "seed", "ignore_eos")} | {
    "max_tokens": "max_new_tokens"
}
TEXTS = {"stop": "stop", "adapter": "adapter", "lora_name": "adapter"}


def read_sampling(parameters: Mapping[str, object], packed: str | None) -> dict[str, Any]:
    """`packed` is the JSON of the input `sampling_parameters`, which wins over the request's `parameters`."""
    options: dict[str, Any] = {}
    for key, value in (dict(parameters) | _unpack(packed)).items():
        if key not in NUMBERS and key not in TEXTS:
            known = ", ".join(sorted(NUMBERS | TEXTS))
            raise InputError(f"the parameter {reprlib.repr(key)} is not honoured. These are: {known}")
        # Triton's own sample clients send numbers as strings.
        if key in NUMBERS and isinstance(value, str):
            with suppress(ValueError, RecursionError):
                value = json.loads(value.lower())
        if value is None or (key == "top_k" and value == -1):
            continue
        if key == "max_tokens":
            value = arguments.whole(key, value, 1)
        if options.setdefault((NUMBERS | TEXTS)[key], value) is not value:
            raise InputError("adapter and lora_name mean the same. Give one of them")
    if not isinstance(options.get("adapter", ""), str):
        raise InputError(f"an adapter's name is a string; got {reprlib.repr(options['adapter'])}")
    return DEFAULTS | options


def _unpack(packed: str | None) -> dict[str, object]:
    with suppress(ValueError, RecursionError):
        if isinstance(content := json.loads(packed or "{}"), dict):
            return content
    raise InputError(f"sampling_parameters must be a JSON object; got {reprlib.repr(packed)}")
