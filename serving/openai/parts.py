"""Reads a JSON object strictly: a key is honoured, or has a value that asks for nothing, or is refused by name."""

from __future__ import annotations

import json
from collections.abc import Mapping
from typing import Any, ClassVar

from pydantic import BaseModel, ConfigDict, ValidationError, model_validator

from tensorsmith.serving.openai.errors import BadParameter

Neutral = Mapping[str, tuple[object, ...]]


def _describe_the_rest(schema: dict[str, Any], part: type[Part]) -> None:
    properties = schema["properties"]
    for key in properties.keys() - schema.get("required", ()):
        properties[key] = {"anyOf": [properties[key], {"type": "null"}]}
    properties |= {key: {"enum": [*values, None]} for key, values in part.neutral.items()}


class Part(BaseModel):
    """A JSON object. A null is the same as a key left out."""

    model_config = ConfigDict(strict=True, extra="forbid", json_schema_extra=_describe_the_rest)
    neutral: ClassVar[Neutral] = {}
    """The keys that we do not honour, with what they may be besides null."""

    @model_validator(mode="before")
    @classmethod
    def _honoured(cls, given: object) -> object:
        if not isinstance(given, dict):
            raise ValueError("must be a JSON object")
        fields = cls.model_fields
        for key in given:
            if key in fields:
                continue
            if (values := cls.neutral.get(key)) is None:
                raise KeyFault(key, "is not a parameter that this server knows. Leave it out")
            if not any(_same(given[key], each) for each in (None, *values)):
                instead = "".join(f", or give {json.dumps(each)}" for each in values[:1])
                raise KeyFault(key, f"is not supported by this server. Leave it out{instead}")
        return {key: value for key, value in given.items() if key in fields and value is not None}


class KeyFault(ValueError):
    def __init__(self, key: str, problem: str) -> None:
        super().__init__(problem)
        self.key = key


def _same(value: object, neutral: object) -> bool:
    return value == neutral and isinstance(value, bool) == isinstance(neutral, bool)


def refusal(error: ValidationError) -> BadParameter:
    """For its first fault."""
    fault = error.errors(include_url=False, include_input=False)[0]
    cause = fault.get("ctx", {}).get("error")
    path = [*fault["loc"], *([cause.key[:80]] if isinstance(cause, KeyFault) else [])]
    name = "".join(f"[{step}]" if isinstance(step, int) else f".{step}" for step in path).removeprefix(".")
    if fault["type"] == "missing":
        problem = "is required"
    else:
        problem = str(cause or fault["msg"]).removeprefix("Input ").removeprefix("List ")
    return BadParameter(name or None, f"`{name}` {problem}" if name else f"the body {problem}")
