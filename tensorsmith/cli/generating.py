"""`generate`: streams a language model's text."""

from __future__ import annotations

import os
import re
import sys
from dataclasses import asdict
from typing import TYPE_CHECKING, Annotated

import typer

from tensorsmith.cli.adapters import Adapters, choose_adapters
from tensorsmith.cli.options import AsJson, Folder, Hosts, Target, Threads, Verbose
from tensorsmith.cli.terminal import plain, show_json
from tensorsmith.errors import InputError

if TYPE_CHECKING:
    from tensorsmith.runtime.decoding import Stream


def generate(
    folder: Folder,
    prompts: Annotated[
        list[str], typer.Argument(metavar="PROMPT...", help="Several run together, and are printed in order.")
    ],
    chat: Annotated[bool, typer.Option("--chat", help="Put each prompt in the chat template.")] = False,
    system: Annotated[str | None, typer.Option(help="A system message. Implies --chat.")] = None,
    ids: Annotated[bool, typer.Option("--ids", help="Each prompt is token ids, such as 1,415,29.")] = False,
    max_new_tokens: Annotated[int, typer.Option("--max-new-tokens", "-n", min=0)] = 64,
    temperature: Annotated[float, typer.Option(help="0 takes the likeliest token.")] = 0.0,
    top_k: Annotated[int, typer.Option(min=0, help="Sample from this many tokens. 0 is all.")] = 0,
    top_p: Annotated[float, typer.Option(help="Sample from the tokens that make up this share.")] = 1.0,
    seed: Annotated[int | None, typer.Option(help="Makes sampling repeatable.")] = None,
    stop: Annotated[list[str] | None, typer.Option(help="End before this text. May be repeated.")] = None,
    ignore_eos: Annotated[bool, typer.Option("--ignore-eos", help="Go on past the end token.")] = False,
    logprobs: Annotated[
        int | None,
        typer.Option(metavar="N", min=0, help="Show each token's log-probability, and the N likeliest's."),
    ] = None,
    prompt_lookup: Annotated[
        bool | None,
        typer.Option(
            help="Check several tokens a step where the text repeats. Default: on where it changes no bit."
        ),
    ] = None,
    adapter: Adapters = None,
    target: Target = None,
    threads: Threads = None,
    hosts: Hosts = None,
    as_json: AsJson = False,
    verbose: Verbose = False,
) -> None:
    """Continue each prompt, and print the new text as it comes."""
    from tensorsmith.decoder import TOKENIZER
    from tensorsmith.runtime.engine import decoder_of
    from tensorsmith.runtime.loading import load

    chat = chat or system is not None
    if chat and ids:
        raise InputError("a chat template takes text. Leave out --ids, or --chat and --system")
    with load(folder, target, threads, hosts=hosts) as engine:
        has_text = TOKENIZER in decoder_of(engine).record.text_files
        if not (has_text or ids):
            raise InputError("this model has no tokenizer. Pass --ids, and give token ids such as 1,415,29")
        given: list[str | list[int]] = [_parse_ids(each) if ids else each for each in prompts]
        if chat:
            if not all(prompts):
                raise InputError("a prompt is empty. Give the user's message")
            opening = [] if system is None else [{"role": "system", "content": system}]
            given = [engine.chat_prompt([*opening, {"role": "user", "content": each}]) for each in prompts]
        # Checked together first, so that an error says which prompt it is about.
        checked = decoder_of(engine).prompts.many(given)
        names = choose_adapters(engine, adapter, len(checked), "prompt") or [None] * len(checked)
        streams = [
            engine.stream(
                prompt,
                max_new_tokens,
                name,
                temperature=temperature,
                ignore_eos=ignore_eos,
                top_k=top_k,
                top_p=top_p,
                seed=seed,
                stop=stop,
                logprobs=logprobs,
                prompt_lookup=prompt_lookup,
            )
            for prompt, name in zip(checked, names, strict=True)
        ]
        try:
            if as_json:
                show_json([asdict(stream.completion()) for stream in streams])
            else:
                for stream in streams:
                    _show(stream, has_text)
            sys.stdout.flush()
        except BrokenPipeError:
            # The reader has all that it wants. Python would complain as it flushes at exit.
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


def _show(stream: Stream, has_text: bool) -> None:
    """A terminal is sent no control characters. A pipe gets the text as it is."""
    shown, gap = plain if sys.stdout.isatty() else str, ""
    for piece in stream:
        text = piece.text if has_text else "".join(f"{gap}{token}" for token in piece.token_ids)
        print(shown(text), end="", flush=True)
        gap = " "
    print()
    done = stream.completion()
    if done.logprobs and done.top_logprobs:
        for token, own, top in zip(done.token_ids, done.logprobs, done.top_logprobs, strict=True):
            print(token, f"{own:.4f}", *(f"{other}:{value:.4f}" for other, value in top.items()), sep="\t")


def _parse_ids(text: str) -> list[int]:
    words = re.findall(r"[^\s,\[\]]+", text)
    for word in words:
        if not re.fullmatch(r"-?[0-9]{1,20}", word):
            raise InputError(f"with --ids a prompt is whole numbers, such as 1,415,29; got {word[:40]!r}")
    return list(map(int, words))
