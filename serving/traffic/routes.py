"""The routes that take a user's features, feedback on an answer, and the canary's percentage."""

from __future__ import annotations

import reprlib
from collections.abc import Mapping
from functools import partial
from typing import Any

from tensorsmith.errors import InputError
from tensorsmith.serving.calls import Call, Refusal
from tensorsmith.serving.http.errors import Schema
from tensorsmith.serving.http.exchange import Exchange
from tensorsmith.serving.http.routes import OBJECT, Operation, Route
from tensorsmith.serving.inference.parameters import read_object, read_parameters, read_switch, read_text
from tensorsmith.serving.inference.routes import require_model
from tensorsmith.serving.inference.schemas import SWITCH, TEXT, record
from tensorsmith.serving.service import Service
from tensorsmith.serving.traffic.features import NOT_KEPT
from tensorsmith.serving.traffic.records import LATEST_TIME

OWNER = ("user", "scene", "feature_version")
LABEL: Schema = {**TEXT, "type": ["string", "integer", "null"]}


def traffic_routes(service: Service) -> list[Route]:
    if service.release().manifest.decoder:
        return []

    def route(name: str, path: str, handle: Any, summary: str, body: Schema, *, work: bool) -> list[Route]:
        describe = partial(Operation, summary, body, choices={"model": [service.name]})
        return [
            Route(name, method, path, partial(handle, service), describe, work=work)
            for method in ("POST", "PUT")
        ]

    features = record(
        {**dict.fromkeys(OWNER, LABEL), "inputs": OBJECT, "time": _number(LATEST_TIME)}, ["user", "inputs"]
    )
    feedback = record({"id": TEXT, "reward": _number(1), "click": SWITCH}, ["id"])
    model = "/v2/models/{model}"
    routes = [
        *route(
            "features",
            f"{model}/features",
            _write_features,
            "Replaces a user's features.",
            features,
            work=True,
        ),
        *route("feedback", f"{model}/feedback", _take_feedback, "Rewards an answer.", feedback, work=True),
    ]
    if service.config.admin:
        percent, path = record({"percent": _number(100)}), "/v2/repository/models/{model}/canary"
        routes += route("admin", path, _set_percent, "Sets the canary's share of users.", percent, work=False)
    return routes


async def _write_features(service: Service, exchange: Exchange) -> None:
    given = await _read(service, exchange, *OWNER, "inputs", "time")
    owner = Call({}, exchange.deadline)
    read_parameters({key: given.get(key) for key in OWNER}, owner, exchange.start)
    if not owner.user:
        raise InputError("the features have no user. Give user, a string or an integer")
    if type(inputs := given.get("inputs")) is not dict:
        raise InputError(
            f'inputs is {reprlib.repr(inputs)}. Expected an object such as {{"history": [3, 17]}}'
        )
    when = None if given.get("time") is None else _read_number(given, "time", LATEST_TIME)
    if (features := service.parts.features) is None:
        raise Refusal(404, NOT_KEPT)
    await exchange.enter()
    release = next(
        (each for each in service.releases.serving() if each.takes(owner)), service.releases.stable
    )
    release.check(owner)
    await features.write(release, owner, inputs, when)
    await exchange.reply_json({"stored": list(inputs)})


async def _take_feedback(service: Service, exchange: Exchange) -> None:
    given = await _read(service, exchange, "id", "reward", "click")
    if not (id := read_text(given.get("id"), "id")):
        raise InputError("the feedback has no id. Give that of the reply that it is about")
    if (given.get("reward") is None) == (given.get("click") is None):
        raise InputError(
            "feedback is either a click, true or false, or a reward from 0 to 1. Give one of them"
        )
    clicked = given.get("reward") is None
    reward = (
        float(read_switch(given, "click", default=False)) if clicked else _read_number(given, "reward", 1)
    )
    await exchange.enter()
    await exchange.reply_json({"outcome": await service.parts.feedback.take(id, reward)})


async def _set_percent(service: Service, exchange: Exchange) -> None:
    percent = _read_number(await _read(service, exchange, "percent"), "percent", 100)
    if (rollout := service.releases.rollout) is None:
        raise Refusal(409, "this server has no canary. Add `canary` to its configuration")
    await service.releases.roll_out(rollout.model_copy(update={"percent": percent}), None)
    await exchange.reply_json({"percent": percent})


async def _read(service: Service, exchange: Exchange, *keys: str) -> Mapping[str, Any]:
    require_model(service, exchange.params["model"])
    return read_object(await exchange.read_json(), "the request", keys)


def _read_number(given: Mapping[str, Any], key: str, most: float) -> float:
    value: Any = given.get(key)
    if type(value) not in (int, float) or not 0 <= value <= most:
        raise InputError(f"{key} is {reprlib.repr(value)}. Expected a number from 0 to {most:g}")
    return float(value)


def _number(most: float) -> Schema:
    return {"type": "number", "minimum": 0, "maximum": most}
