"""How an instance opens its engine, from the `parameters` and `instance_group` of the model's config."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from tensorsmith.errors import InputError
from tensorsmith.runtime.numa.demands import Replicas
from tensorsmith.runtime.threads import usable_cpus
from tensorsmith.serving.shipping import WRAPPED

OURS = ("threads", "replicas", "hosts", WRAPPED)


@dataclass(frozen=True)
class Instance:
    threads: int | None
    replicas: Replicas
    hosts: str | None
    wrapped: bool


def read_instance(config: Mapping[str, Any], args: Mapping[str, str]) -> Instance:
    """`load` checks the values."""
    given = {key: value["string_value"] for key, value in config.get("parameters", {}).items()}
    # The Python backend's own are in capitals.
    if unknown := [key for key in given if key not in OURS and not key.isupper()]:
        raise InputError(
            f"config.pbtxt has the unknown parameter {unknown[0]!r}. There are {', '.join(OURS)}"
        )
    if args["model_instance_kind"] == "GPU" and args["model_instance_device_id"] != "0":
        raise InputError(
            "tensorsmith's engine runs on the first visible GPU, and config.pbtxt puts an instance on GPU "
            f"{args['model_instance_device_id']}. Use KIND_MODEL, and one server for each GPU"
        )
    numbers = {key: int(text) if text.isdecimal() and len(text) < 10 else text for key, text in given.items()}
    instances = sum(group["count"] for group in config["instance_group"])
    share = max(1, usable_cpus() // instances) if instances > 1 else None
    return Instance(
        numbers.get("threads", share),
        numbers.get("replicas"),
        given.get("hosts"),
        given.get(WRAPPED) == "true",
    )
