"""What a route declares. A group of routes is a function from the service to a list of these."""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass, field

from tensorsmith.serving.http.errors import PLAIN, ErrorForm, Schema
from tensorsmith.serving.http.exchange import JSON, Exchange

OBJECT: Schema = {"type": "object"}


@dataclass(frozen=True)
class Operation:
    """A route's part of the OpenAPI description. The key and the failures are added for it."""

    summary: str
    body: Schema | None = None
    replies: Mapping[str, Schema] = field(default_factory=lambda: {JSON: OBJECT})
    """The answer, by media type."""
    choices: Mapping[str, Sequence[str]] = field(default_factory=dict)
    """The values that a parameter in the path now takes. Any other parameter is free text."""


@dataclass(frozen=True)
class Route:
    name: str
    """The metrics' `route` label."""
    method: str
    path: str
    """In Starlette's notation. The parameters arrive in `Exchange.params`."""
    handle: Callable[[Exchange], Awaitable[None]]
    """It replies or raises. It is cancelled if the client leaves."""
    describe: Callable[[], Operation]
    form: ErrorForm = PLAIN
    work: bool = False
    """Refused unread while the server drains or its queue is full. `handle` still calls `Exchange.enter`."""
    public: bool = False
    """Needs no key."""
