"""Every key of `serve.yaml`, with its type and its default."""

from __future__ import annotations

from typing import Annotated, Any

from pydantic import BeforeValidator, Field, PlainValidator, model_validator

from tensorsmith.runtime.numa.demands import MOST_REPLICAS, Replicas
from tensorsmith.serving.config.types import Names, Optional, Pause, Percent, Seconds, Target
from tensorsmith.settings import values
from tensorsmith.settings.kinds import Bytes, Count, Fraction, Size, Switch, Text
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


class FeatureCache(Section):
    ttl: Seconds = 7 * 86_400.0
    """From when a user's features were written."""
    memory: Bytes = 256 << 20


class ResultCache(Section):
    ttl: Seconds = 300.0
    """From when a result was last used."""
    memory: Bytes = 256 << 20


class ColdStart(Section):
    file: Text

    @model_validator(mode="before")
    @classmethod
    def _take_a_path(cls, written: Any) -> Any:
        return {"file": written} if isinstance(written, str) else written


class Cache(Section):
    url: Text | None = None
    """Of a Redis or Valkey. Without one, each level is held in this process, within its `memory`."""
    timeout: Seconds = 0.1
    features: Annotated[FeatureCache | None, Optional] = None
    results: Annotated[ResultCache | None, Optional] = None
    cold_start: ColdStart | None = None


class Canary(Section):
    artifact: Text
    percent: Percent
    scenes: Names | None = None
    regions: Names | None = None
    salt: Text = ""
    """Another salt puts other users first."""
    shadow: Switch = False
    tolerance: Annotated[float, Field(ge=0), BeforeValidator(values.number)] = 1e-3
    """The largest difference that a shadow's answer may have and count as the same."""
    timeout: Seconds = 2.0
    """After this the stable artifact answers."""

    @model_validator(mode="before")
    @classmethod
    def _shadow_all(cls, written: Any) -> Any:
        shadow = isinstance(written, dict) and values.as_switch(written.get("shadow"))
        return {"percent": 100} | written if shadow else written


class CircuitBreaker(Section):
    failure_threshold: Annotated[Fraction, Field(gt=0)] = 0.3
    recovery_timeout: Seconds = 30.0
    window: Annotated[Count, Field(le=10_000)] = 20
    """The latest calls that count."""
    min_requests: Count = 5


class Exploration(Section):
    min_share: Fraction = 0.02
    heads: Names | None = None
    """By default all adapters in service."""
    bandit: Switch = True
    seed: Size | None = None
    feedback_ttl: Seconds = 3600.0
    memory: Bytes = 128 << 20
    """For the requests that feedback may still come for."""


class Rule(Section):
    target: Target
    min_rows: Size = 0
    max_rows: Count | None = None
    scenes: Names | None = None
    adapters: Names | None = None


def _replicas(value: object) -> Replicas:
    if str(value).lower() == "auto":
        return "auto"
    if not (text := str(value)).isdecimal() or len(text) > 9 or not 1 <= int(text) <= MOST_REPLICAS:
        raise ValueError(f"is {values.show(value)}. Write auto, or a number from 1 to {MOST_REPLICAS}")
    return int(text)


class Config(Section):
    target: Target | None = None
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
    cache: Cache | None = None
    canary: Canary | None = None
    circuit_breaker: Annotated[CircuitBreaker | None, Optional] = None
    exploration: Annotated[Exploration | None, Optional] = None
    workers: list[Rule] = []

    def traffic_sections(self) -> list[str]:
        """Those that are set."""
        return [
            key
            for key in ("cache", "canary", "circuit_breaker", "exploration", "workers")
            if getattr(self, key)
        ]
