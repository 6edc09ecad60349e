"""The bodies of the two routes that generate: what we honour, and the values at which the rest asks for nothing."""

from __future__ import annotations

from abc import ABC, abstractmethod
from typing import Annotated, ClassVar, Literal, Self

from pydantic import (
    BeforeValidator,
    Field,
    SkipValidation,
    ValidationError,
    model_validator,
)

from tensorsmith.runtime.decoding import arguments
from tensorsmith.serving.openai.errors import BadParameter, blaming
from tensorsmith.serving.openai.parts import KeyFault, Neutral, Part, refusal

MOST_CHOICES = 128
MOST_LOGPROBS = 20
MOST_MESSAGES = 10_000
MOST_PARTS = 1000

NOT_SAMPLED: Neutral = {
    "frequency_penalty": (0,),
    "presence_penalty": (0,),
    "logit_bias": ({},),
    "repetition_penalty": (1,),
    "min_p": (0,),
    "min_tokens": (0,),
    "stop_token_ids": ([],),
    "include_stop_str_in_output": (False,),
    "skip_special_tokens": (True,),
}


class StreamOptions(Part):
    neutral: ClassVar[Neutral] = {"include_obfuscation": (False,)}
    include_usage: bool = False
    continuous_usage_stats: bool = False


class Parameters(Part, ABC):
    model: str
    n: Annotated[int, Field(ge=1, le=MOST_CHOICES)] = 1
    seed: int | None = None
    temperature: Annotated[float, Field(ge=0)] = 1.0
    top_p: Annotated[float, Field(gt=0, le=1)] = 1.0
    top_k: Annotated[int, Field(ge=-1)] = 0
    stop: SkipValidation[str | list[str] | None] = None
    ignore_eos: bool = False
    prompt_lookup: bool | None = None
    return_token_ids: bool = False
    stream: bool = False
    stream_options: StreamOptions | None = None
    user: str | None = None

    @classmethod
    def read(cls, body: object) -> Self:
        try:
            parameters = cls.model_validate(body)
        except ValidationError as error:
            raise refusal(error) from None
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
        if (options := self.stream_options) and options.continuous_usage_stats and not options.include_usage:
            raise BadParameter(
                "stream_options.continuous_usage_stats",
                "`continuous_usage_stats` needs `include_usage: true`. Set that, or leave it out",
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
            raise KeyFault("type", 'must be "text", since this server takes no other content')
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
        # Clients add these to an answer, and send it back in the next turn.
        **dict.fromkeys(("parsed", "reasoning", "reasoning_content"), ()),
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
    chat_template_kwargs: dict[str, object] = Field(default_factory=dict)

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
        if taken := self.chat_template_kwargs.keys() & {"messages", "self", "tools"}:
            raise BadParameter(
                "chat_template_kwargs",
                f"`chat_template_kwargs` cannot set `{min(taken)}`. Leave that key out",
            )
