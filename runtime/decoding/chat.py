"""Renders messages with an artifact's chat template.

A template is a stranger's program. Jinja's sandbox bounds what it can reach, but not its time or memory, so it runs
in a process of its own, which starts on first use.
"""

from __future__ import annotations

import json
import os
import reprlib
import signal
import subprocess
import sys
import threading
import weakref
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import IO, Any, cast

from tensorsmith.errors import ArtifactError, InputError, RunError
from tensorsmith.runtime.decoding import chat_worker


class ChatTemplate:
    def __init__(self, source: bytes, special_tokens: Mapping[str, str]) -> None:
        self._source = source.decode(errors="replace")
        self._defaults = {"tools": None, "documents": None, **special_tokens}
        # Both are kept by process, since a fork must use neither of its parent's.
        self._locks: dict[int, threading.Lock] = {}
        self._workers: dict[int, _Worker] = {}

    def render(self, messages: object, variables: Mapping[str, object]) -> str:
        given = {**self._defaults, **variables, "messages": _check_messages(messages)}
        # Many a template is right without `add_generation_prompt`, and None or [] asks for nothing.
        needed = [
            name
            for name, value in variables.items()
            if name != "add_generation_prompt"
            and value is not None
            and not (isinstance(value, list) and not value)
        ]
        try:
            job = json.dumps({"template": self._source, "variables": given, "needed": needed})
        except (TypeError, ValueError, RecursionError) as error:
            raise InputError(f"a chat template takes only what JSON can hold: {error}") from None
        if len(job) > chat_worker.MOST_CHARACTERS:
            raise InputError(
                f"the messages take more than {chat_worker.MOST_CHARACTERS:,} bytes. Shorten them"
            )
        process = os.getpid()
        with self._locks.setdefault(process, threading.Lock()):
            # A worker is put back only once it has answered, so no caller reads another's answer.
            worker = self._workers.pop(process, None)
            worker = worker if worker and worker.alive() else _Worker()
            try:
                answer = worker.ask(job)
            except BaseException:
                worker.stop()
                raise
            self._workers[process] = worker
        if "unused" in answer:
            raise InputError(
                f"this model's chat template does not use {answer['unused']!r}. Check its spelling, or leave it out"
            )
        if "refusal" in answer:
            raise InputError(f"the chat template refuses these messages: {answer['refusal']}")
        if "fault" in answer:
            raise ArtifactError(
                f"the chat template failed on these messages: {answer['fault']}. Check the messages, or write the "
                "prompt without the template"
            )
        return answer["text"]

    def close(self) -> None:
        self._workers.clear()


class _Worker:
    def __init__(self) -> None:
        try:
            self._child = subprocess.Popen(
                [sys.executable, "-P", chat_worker.__file__],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.DEVNULL,
                env={**os.environ, "PYTHONPATH": os.pathsep.join(filter(None, map(str, sys.path)))},
                start_new_session=True,
            )
        except OSError as error:
            raise RunError(f"cannot start {sys.executable!r} to render the chat template: {error}") from None
        self.stop = weakref.finalize(self, _stop, self._child, os.getpid())

    def alive(self) -> bool:
        return self._child.poll() is None

    def ask(self, job: str) -> dict[str, str]:
        jobs, answers = cast(IO[bytes], self._child.stdin), cast(IO[bytes], self._child.stdout)
        with suppress(BrokenPipeError):
            jobs.write(job.encode() + b"\n")
            jobs.flush()
        if (line := answers.readline()).endswith(b"\n"):
            return dict(json.loads(line))
        if (status := self._child.wait()) == -signal.SIGPROF:
            return {"fault": f"it ran for more than {chat_worker.CPU_SECONDS} seconds"}
        raise RunError(f"the process that renders the chat template ended with status {status}. Try again")


def _stop(child: subprocess.Popen[bytes], owner: int) -> None:
    if os.getpid() == owner:
        with suppress(BrokenPipeError), child:
            child.kill()


def _check_messages(messages: object) -> list[dict[str, Any]]:
    example = 'such as [{"role": "user", "content": "Hello"}]'
    if not isinstance(messages, Sequence) or isinstance(messages, str | bytes) or not messages:
        raise InputError(f"messages must be a list of dicts, {example}; got {reprlib.repr(messages)}")
    for place, message in enumerate(messages):
        if not (
            isinstance(message, Mapping)
            and isinstance(message.get("role"), str)
            and (isinstance(message.get("content"), str | list) or message.get("tool_calls"))
        ):
            raise InputError(
                f"message {place} needs a role and a content, {example}; got {reprlib.repr(message)}"
            )
    # Templates test for a key, and would print a None.
    return [{key: value for key, value in message.items() if value is not None} for message in messages]
