"""The process that renders a chat template, in Jinja's sandbox and under limits on its time and memory.

It runs as a script, and imports nothing of ours. Each line in is a JSON object with `template`, `variables` and
`needed`, the names that it must use. Each line out has `text`, or `unused` with such a name, or `refusal` if the
template turned the messages down, or `fault`.
"""

from __future__ import annotations

import functools
import json
import resource
import signal
import sys
from contextlib import suppress
from datetime import datetime
from typing import Any, NoReturn

from jinja2 import Template, nodes
from jinja2.exceptions import SecurityError
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

CPU_SECONDS = 2
MEMORY_BYTES = 512 << 20
MOST_CHARACTERS = 16 << 20


class Refusal(Exception):
    """What a template raises about its messages."""


class GenerationTag(Extension):
    """`{% generation %}` marks the assistant's part for training, and changes no text."""

    tags = {"generation"}  # noqa: RUF012 (Jinja declares it on the instance)

    def parse(self, parser: Parser) -> nodes.Node:
        line = next(parser.stream).lineno
        return nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True), lineno=line)


class Sandbox(ImmutableSandboxedEnvironment):
    def unsafe_undefined(self, obj: Any, attribute: str) -> NoReturn:
        """Jinja would print such an attribute as nothing."""
        raise SecurityError(f"the sandbox forbids {attribute!r} of a {type(obj).__name__}")


def _refuse(message: object) -> NoReturn:
    raise Refusal(message)


def _to_json(
    value: object,
    ensure_ascii: bool = False,
    indent: Any = None,
    separators: Any = None,
    sort_keys: bool = False,
) -> str:
    """Jinja's own filter escapes HTML."""
    return json.dumps(
        value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys
    )


@functools.cache
def _compile(source: str) -> tuple[Template, set[str]]:
    """With the names that it mentions."""
    sandbox = Sandbox(trim_blocks=True, lstrip_blocks=True, extensions=[loopcontrols, GenerationTag])
    sandbox.filters["tojson"] = _to_json
    offered = {"raise_exception": _refuse, "strftime_now": lambda form: datetime.now().strftime(form)}
    tree = sandbox.parse(source)
    names = {node.name for node in tree.find_all(nodes.Name)}
    return sandbox.from_string(tree, offered), names


def _answer(line: str) -> dict[str, str]:
    try:
        job = json.loads(line)
        template, names = _compile(job["template"])
        if unused := set(job["needed"]) - names:
            return {"unused": min(unused)}
        text = template.render(job["variables"])
    except Refusal as error:
        return {"refusal": str(error)[:1000]}
    except MemoryError:
        return {"fault": f"it needs more than {MEMORY_BYTES >> 20} MiB of memory"}
    except Exception as error:
        return {"fault": f"{type(error).__name__}: {str(error)[:1000]}"}
    if len(text) > MOST_CHARACTERS:
        return {"fault": f"it wrote more than {MOST_CHARACTERS:,} characters"}
    return {"text": text}


def main() -> None:
    # This fails where the limit is lower already, and on macOS.
    with suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_AS, (MEMORY_BYTES, MEMORY_BYTES))
    # The timer's signal ends the process, even within one long call into C.
    signal.signal(signal.SIGPROF, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGPROF])
    for line in sys.stdin:
        signal.setitimer(signal.ITIMER_PROF, CPU_SECONDS)
        print(json.dumps(_answer(line)), flush=True)


if __name__ == "__main__":
    main()
