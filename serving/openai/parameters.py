"""The bodies of the two routes that generate: what we honour, and the values at which the rest asks for nothing."""

from __future__ import annotations

import json
from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    SkipValidation,
    ValidationError,
    model_validator,
)

from tensorsmith.runtime.decoding import arguments
from tensorsmith.serving.openai.errors import BadParameter, blaming

MOST_CHOICES = 128
MOST_LOGPROBS = 20
MOST_MESSAGES = 10_000
MOST_PARTS = 1000

Neutral = Mapping[str, tuple[object, ...]]
NOT_SAMPLED: Neutral = {
    "frequency_penalty": (0,),
    "presence_penalty": (0,),
    "logit_bias": ({},),
    "repetition_penalty": (1,),
    "min_p": (0,),
    "min_tokens": (0,),
}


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
                raise _KeyFault(key, "is not a parameter that this server knows. Leave it out")
            if not any(_same(given[key], each) for each in (None, *values)):
                instead = "".join(f", or give {json.dumps(each)}" for each in values[:1])
                raise _KeyFault(key, f"is not supported by this server. Leave it out{instead}")
        return {key: value for key, value in given.items() if key in fields and value is not None}


class _KeyFault(ValueError):
    def __init__(self, key: str, problem: str) -> None:
        super().__init__(problem)
        self.key = key


def _same(value: object, neutral: object) -> bool:
    return value == neutral and isinstance(value, bool) == isinstance(neutral, bool)


class StreamOptions(Part):
    neutral: ClassVar[Neutral] = {"include_obfuscation": (False,)}
    include_usage: bool = False


class Parameters(Part, ABC):
    model: str
    n: Annotated[int, Field(ge=1, le=MOST_CHOICES)] = 1
    seed: int | None = None
    temperature: Annotated[float, Field(ge=0)] = 1.0
    top_p: Annotated[float, Field(gt=0, le=1)] = 1.0
    top_k: Annotated[int, Field(ge=-1)] = 0
    stop: SkipValidation[str | list[str] | None] = None
    ignore_eos: bool = False
    return_token_ids: bool = False
    stream: bool = False
    stream_options: StreamOptions | None = None
    user: str | None = None

    @classmethod
    def read(cls, body: object) -> Self:
        try:
            parameters = cls.model_validate(body)
        except ValidationError as error:
            raise _refusal(error.errors(include_url=False, include_input=False)[0]) from None
        parameters._check()
        return parameters

    @property
    @abstractmethod
    def likeliest(self) -> int | None:
        """How many tokens' log-probabilities come beside the chosen one's. None for not even that."""

    def _check(self) -> None:
        with blaming("stop"):
            arguments.stop_strings(self.stop)
        if self.stream_options and not self.stream:
            raise BadParameter(
                "stream_options", "`stream_options` needs `stream: true`. Set that, or leave it out"
            )


class CompletionParameters(Parameters):
    neutral: ClassVar[Neutral] = {**NOT_SAMPLED, "best_of": (1,), "suffix": ("",)}
    # The decoder checks a prompt, and looks at its length first.
    prompt: SkipValidation[str | list[str] | list[int] | list[list[int]]]
    max_tokens: Annotated[int, Field(ge=0)] = 16
    logprobs: Annotated[int, Field(ge=0, le=MOST_LOGPROBS)] | None = None
    echo: bool = False

    @property
    def likeliest(self) -> int | None:
        return self.logprobs

    def _check(self) -> None:
        super()._check()
        if not isinstance(self.prompt, str | list):
            raise BadParameter("prompt", "`prompt` must be a string, a list of token ids, or a list of those")
        if self.echo and self.logprobs is not None:
            raise BadParameter(
                "echo",
                "`echo` is not supported with `logprobs`, since a prompt's tokens are not scored. Leave one out",
            )


class TextPart(Part):
    neutral: ClassVar[Neutral] = {"prompt_cache_breakpoint": ()}
    type: Literal["text"]
    text: str

    @model_validator(mode="before")
    @classmethod
    def _is_text(cls, given: object) -> object:
        """It runs before the keys are checked, since other content has keys of its own."""
        if isinstance(given, dict) and given.get("type") != "text":
            raise _KeyFault("type", 'must be "text", since this server takes no other content')
        return given


def _as_parts(content: object) -> object:
    if not isinstance(content, str | list):
        raise ValueError("must be a string or a list of text parts")
    return [{"type": "text", "text": content}] if isinstance(content, str) else content


Parts = Annotated[list[TextPart], Field(max_length=MOST_PARTS, fail_fast=True)]


class Message(Part):
    neutral: ClassVar[Neutral] = {
        "tool_calls": ([],),
        "annotations": ([],),
        **dict.fromkeys(("tool_call_id", "function_call", "refusal", "audio"), ()),
    }
    role: Literal["system", "developer", "user", "assistant"]
    content: Annotated[Parts, BeforeValidator(_as_parts, json_schema_input_type=str | Parts)]
    name: str | None = None

    def for_template(self) -> dict[str, str | None]:
        role = "system" if self.role == "developer" else self.role
        return {"role": role, "content": "\n".join(part.text for part in self.content), "name": self.name}


class ChatParameters(Parameters):
    neutral: ClassVar[Neutral] = {
        **NOT_SAMPLED,
        "tools": ([],),
        "tool_choice": ("none", "auto"),
        "parallel_tool_calls": (True, False),
        "functions": ([],),
        "function_call": ("none", "auto"),
        "response_format": ({"type": "text"},),
        "modalities": (["text"],),
        "store": (False,),
        "metadata": ({},),
        "service_tier": ("auto", "default"),
        "reasoning_effort": ("none",),
        "verbosity": ("medium",),
        **dict.fromkeys(("audio", "prediction", "moderation", "web_search_options", "safety_identifier"), ()),
        **dict.fromkeys(("prompt_cache_key", "prompt_cache_options", "prompt_cache_retention"), ()),
    }
    messages: Annotated[list[Message], Field(min_length=1, max_length=MOST_MESSAGES, fail_fast=True)]
    max_completion_tokens: Annotated[int, Field(ge=1)] | None = None
    max_tokens: Annotated[int, Field(ge=1)] | None = None
    logprobs: bool = False
    top_logprobs: Annotated[int, Field(ge=0, le=MOST_LOGPROBS)] = 0

    @property
    def new_tokens(self) -> int | None:
        """None for as many as there is room for."""
        return self.max_completion_tokens or self.max_tokens

    @property
    def likeliest(self) -> int | None:
        return self.top_logprobs if self.logprobs else None

    def _check(self) -> None:
        super()._check()
        if self.top_logprobs and not self.logprobs:
            raise BadParameter(
                "top_logprobs", "`top_logprobs` needs `logprobs: true`. Set that, or leave it out"
            )
        if self.max_tokens not in (None, self.new_tokens):
            raise BadParameter(
                "max_tokens", "`max_tokens` and `max_completion_tokens` differ. Give one of them"
            )


def _refusal(fault: Mapping[str, Any]) -> BadParameter:
    cause = fault.get("ctx", {}).get("error")
    path = [*fault["loc"], *([cause.key[:80]] if isinstance(cause, _KeyFault) else [])]
    name = "".join(f"[{step}]" if isinstance(step, int) else f".{step}" for step in path).removeprefix(".")
    if fault["type"] == "missing":
        problem = "is required"
    else:
        problem = str(cause or fault["msg"]).removeprefix("Input ").removeprefix("List ")
    return BadParameter(name or None, f"`{name}` {problem}" if name else f"the body {problem}")
