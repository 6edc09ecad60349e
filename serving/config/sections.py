"""Every key of `serve.yaml`, with its type and its default."""

from __future__ import annotations

from typing import Annotated

from pydantic import BeforeValidator, Field, PlainValidator

from tensorsmith.runtime.numa.demands import MOST_REPLICAS, Replicas
from tensorsmith.serving.config.types import Bytes, Count, Pause, Seconds, Size, Switch, Text
from tensorsmith.settings import values
from tensorsmith.settings.section import Section


class LoadShedding(Section):
    max_concurrent: Count = 500
    """Requests in service at once."""
    queue_size: Size = 1000
    """Requests that may wait for a place among those."""


class Limits(Section):
    body: Bytes = 64 << 20
    buffered: Bytes = 1 << 30
    """The bodies of all requests in service together."""
    logits: Bytes = 256 << 20
    """What a decoder may be asked for through `infer`."""
    rows: Count = 65_536
    """In one request. For a decoder, its prompts times its choices."""
    tokens: Count = 131_072
    """In one request: all its `input_ids`, or its prompts and all that it may generate."""
    timeout: Seconds = 30.0
    generation_timeout: Seconds = 600.0
    idle: Seconds = 75.0
    """How long a connection may go without sending a request's headers, or without reading its reply."""


class Batching(Section):
    max_rows: Count | None = None
    """By default the `max` of the recipe's batch axis."""


class Admin(Section):
    folder: Text
    """Turns on the routes that load adapters and artifacts, which read from nowhere else."""


class Drain(Section):
    delay: Pause = 0.0
    """How long the server goes on taking requests after it stops being ready."""
    timeout: Seconds = 30.0


class Logs(Section):
    requests: Switch = False
    """A line for each request. Failures of the server's own always get one."""


def _replicas(value: object) -> Replicas:
    if str(value).lower() == "auto":
        return "auto"
    if not (text := str(value)).isdecimal() or len(text) > 9 or not 1 <= int(text) <= MOST_REPLICAS:
        raise ValueError(f"is {values.show(value)}. Write auto, or a number from 1 to {MOST_REPLICAS}")
    return int(text)


class Config(Section):
    target: Annotated[Text, BeforeValidator(lambda value: values.text(value).lower())] | None = None
    threads: Annotated[Count, Field(le=1024)] | None = None
    replicas: Annotated[Replicas, PlainValidator(_replicas)] = "auto"
    hosts: Text | None = None
    allow_unvalidated: Switch = False
    watch: Switch = True
    """Whether a new artifact in the same folder takes over by itself."""
    load_shedding: LoadShedding = Field(default_factory=LoadShedding)
    limits: Limits = Field(default_factory=Limits)
    batching: Batching = Field(default_factory=Batching)
    admin: Admin | None = None
    drain: Drain = Field(default_factory=Drain)
    logs: Logs = Field(default_factory=Logs)
