"""Turns a request's parameters into what the decoder is asked for. It tokenizes, so it is not for the event loop."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from tensorsmith.errors import ArtifactError
from tensorsmith.runtime.decoding import Decoder, Stream
from tensorsmith.runtime.decoding.prompts import MOST_CHARACTERS_A_TOKEN
from tensorsmith.runtime.engine import Engine, decoder_of
from tensorsmith.serving.calls import too_much
from tensorsmith.serving.config.sections import Limits
from tensorsmith.serving.openai.errors import BadParameter, blaming
from tensorsmith.serving.openai.models import adapter_for
from tensorsmith.serving.openai.parameters import ChatParameters, CompletionParameters, Parameters


@dataclass(frozen=True)
class Order:
    """All of it is checked. Choice `index` continues prompt `index // n`."""

    parameters: Parameters
    adapter: str | None
    prompts: list[list[int]]
    new_tokens: int
    echoes: list[str] | None = None

    def start(self, engine: Engine) -> Iterator[Stream]:
        asked, vocabulary = self.parameters, decoder_of(engine).record.vocabulary
        for prompt in self.prompts:
            for choice in range(asked.n):
                yield engine.stream(
                    prompt,
                    self.new_tokens,
                    self.adapter,
                    asked.temperature,
                    asked.ignore_eos,
                    top_k=max(0, asked.top_k),
                    top_p=asked.top_p,
                    prompt_lookup=asked.prompt_lookup,
                    seed=None if asked.seed is None else asked.seed + choice,
                    stop=asked.stop,
                    logprobs=asked.likeliest and min(asked.likeliest, vocabulary),
                )


def completion_order(body: object, engine: Engine, limits: Limits) -> Order:
    asked, decoder = CompletionParameters.read(body), decoder_of(engine)
    adapter = adapter_for(asked.model, engine)
    several = isinstance(asked.prompt, list) and asked.prompt and isinstance(asked.prompt[0], str | list)
    given: list[object] = [*asked.prompt] if several else [asked.prompt]
    _check_rows(len(given) * asked.n, limits)
    if decoder.tokenizer is None:
        _refuse_text(stop=asked.stop, echo=asked.echo)
    prompts, total = [], 0
    for place, each in enumerate(given):
        if isinstance(each, str):
            _check_characters(len(each), limits)
        with blaming("prompt"):
            prompts.append(decoder.prompts.one(each, f"prompt {place}" if len(given) > 1 else "the prompt"))
        total += _tokens(prompts[-1], asked.n, asked.max_tokens, decoder)
        _check_tokens(total, limits)
    echoes = None
    if asked.echo and (tokenizer := decoder.tokenizer):
        echoes = [
            each if isinstance(each, str) else tokenizer.decode(ids)
            for each, ids in zip(given, prompts, strict=True)
        ]
    return Order(asked, adapter, prompts, asked.max_tokens, echoes)


def chat_order(body: object, engine: Engine, limits: Limits) -> Order:
    asked, decoder = ChatParameters.read(body), decoder_of(engine)
    adapter = adapter_for(asked.model, engine)
    _check_rows(asked.n, limits)
    _check_characters(sum(len(part.text) for each in asked.messages for part in each.content), limits)
    variables: dict[str, Any] = asked.chat_template_kwargs
    # A template that fails does so on these messages, or on those variables.
    with blaming(None if variables else "messages", ArtifactError):
        prompt = engine.chat_prompt([each.for_template() for each in asked.messages], **variables)
    new_tokens = asked.new_tokens or max(1, (limits.tokens - len(prompt)) // asked.n)
    _check_tokens(_tokens(prompt, asked.n, new_tokens, decoder), limits)
    return Order(asked, adapter, [prompt], new_tokens)


def _tokens(prompt: list[int], choices: int, new_tokens: int, decoder: Decoder) -> int:
    return len(prompt) + choices * min(new_tokens, decoder.record.longest - len(prompt))


def _refuse_text(**given: object) -> None:
    for name, value in given.items():
        if value:
            raise BadParameter(name, f"`{name}` needs a tokenizer, and this model has none. Leave it out")


def _check_rows(rows: int, limits: Limits) -> None:
    if rows > limits.rows:
        raise too_much(f"asks for {rows:,} choices", f"{limits.rows:,}", "rows")


def _check_characters(characters: int, limits: Limits) -> None:
    if characters > MOST_CHARACTERS_A_TOKEN * limits.tokens:
        raise too_much(f"has a prompt of {characters:,} characters", f"{limits.tokens:,} tokens", "tokens")


def _check_tokens(tokens: int, limits: Limits) -> None:
    if tokens > limits.tokens:
        raise too_much(
            f"may take {tokens:,} tokens or more, with those to come", f"{limits.tokens:,}", "tokens"
        )
