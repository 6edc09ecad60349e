"""The routes that load artifacts and adapters. They exist only with `admin.folder`."""

from __future__ import annotations

import asyncio
import reprlib
from collections.abc import Awaitable, Mapping
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

from tensorsmith.errors import InputError, TensorsmithError
from tensorsmith.serving.calls import Refusal
from tensorsmith.serving.http.bodies import parse_object
from tensorsmith.serving.http.confining import confine
from tensorsmith.serving.http.errors import PLAIN, Schema
from tensorsmith.serving.http.exchange import Exchange
from tensorsmith.serving.http.routes import Operation, Route
from tensorsmith.serving.inference.parameters import LONGEST_TEXT, read_object, read_switch
from tensorsmith.serving.inference.routes import require_model
from tensorsmith.serving.inference.schemas import SWITCH, record
from tensorsmith.serving.openai.errors import FORM
from tensorsmith.serving.service import Service

LONGEST_PATH = 4096
PATH: Schema = {
    "type": "string",
    "minLength": 1,
    "maxLength": LONGEST_PATH,
    "description": "In admin.folder.",
}
NAME: Schema = {"type": "string", "minLength": 1, "maxLength": LONGEST_TEXT}

T = TypeVar("T")


def admin_routes(service: Service) -> list[Route]:
    if service.config.admin is None:
        return []
    admin = _Admin(service, service.file.resolve(service.config.admin.folder))
    adapter = "/v2/repository/models/{model}/adapters/{adapter}"
    table = (
        (
            "/v2/repository/models/{model}/load",
            admin.load_artifact,
            "Replaces the artifact, by default with the folder that has the model's name.",
            record({"parameters": {**record({"path": PATH}, ()), "type": ["object", "null"]}}, ()),
        ),
        (f"{adapter}/load", admin.load_adapter, "Loads or replaces an adapter.", record({"path": PATH})),
        (f"{adapter}/unload", admin.unload_adapter, "Unloads an adapter.", record({}, ())),
        (
            "/v1/load_lora_adapter",
            admin.load_lora,
            "Loads or replaces an adapter, as vLLM's route does.",
            record(
                {"lora_name": NAME, "lora_path": PATH, "load_inplace": SWITCH}, ["lora_name", "lora_path"]
            ),
        ),
        ("/v1/unload_lora_adapter", admin.unload_lora, "Unloads an adapter.", record({"lora_name": NAME})),
    )
    choices = {"model": [service.name]}
    return [
        Route(
            "admin",
            "POST",
            path,
            handle,
            partial(Operation, summary, body, choices=choices),
            FORM if path.startswith("/v1/") else PLAIN,
        )
        for path, handle, summary, body in table
    ]


class _Admin:
    def __init__(self, service: Service, root: Path) -> None:
        self._service, self._root = service, root

    async def load_artifact(self, exchange: Exchange) -> None:
        require_model(self._service, exchange.params["model"])
        given = read_object((await _read(exchange, "parameters")).get("parameters"), "parameters", ("path",))
        folder = await self._find(given or {"path": self._service.name}, "path")
        releases = self._service.releases
        # A link that is being served stays the one to follow.
        release = await _or_refused(
            releases.replace(None if releases.stable.folder.resolve() == folder else folder)
        )
        await exchange.reply_json({"model_name": self._service.name, "model_version": release.version})

    async def load_adapter(self, exchange: Exchange) -> None:
        require_model(self._service, exchange.params["model"])
        name = _text(exchange.params, "adapter", LONGEST_TEXT)
        await self._load(exchange, name, await self._find(await _read(exchange, "path"), "path"))

    async def unload_adapter(self, exchange: Exchange) -> None:
        require_model(self._service, exchange.params["model"])
        await _read(exchange)
        await self._unload(exchange, exchange.params["adapter"])

    async def load_lora(self, exchange: Exchange) -> None:
        given = await _read(exchange, "lora_name", "lora_path", "load_inplace")
        name = _text(given, "lora_name", LONGEST_TEXT)
        if not read_switch(given, "load_inplace", default=True) and name in self._adapters():
            raise InputError(f"the adapter {name!r} is loaded already. Leave load_inplace out to replace it")
        await self._load(exchange, name, await self._find(given, "lora_path"))

    async def unload_lora(self, exchange: Exchange) -> None:
        await self._unload(exchange, _text(await _read(exchange, "lora_name"), "lora_name", LONGEST_TEXT))

    async def _load(self, exchange: Exchange, name: str, folder: Path) -> None:
        if name == self._service.name:
            raise InputError(f"{name!r} is the model's own name. Give the adapter another")
        await _or_refused(self._service.releases.load_adapter(name, folder))
        await exchange.reply_json({"adapters": self._adapters()})

    async def _unload(self, exchange: Exchange, name: str) -> None:
        if name not in (loaded := self._adapters()):
            raise Refusal(404, f"unknown adapter {reprlib.repr(name)}. Loaded: {', '.join(loaded) or 'none'}")
        await _or_refused(self._service.releases.unload_adapter(name))
        await exchange.reply_json({"adapters": self._adapters()})

    async def _find(self, given: Mapping[str, Any], key: str) -> Path:
        return await asyncio.to_thread(confine, self._root, _text(given, key, LONGEST_PATH))

    def _adapters(self) -> list[str]:
        return self._service.release().engine.list_adapters()


async def _read(exchange: Exchange, *keys: str) -> Mapping[str, Any]:
    return read_object(parse_object(await exchange.read() or b"{}"), "the request", keys)


def _text(given: Mapping[str, Any], key: str, longest: int) -> str:
    value = given.get(key)
    if type(value) is not str or not 0 < len(value) <= longest or not value.isprintable():
        raise InputError(f"{key} is {reprlib.repr(value)}. Expected 1 to {longest} printable characters")
    return value


async def _or_refused(change: Awaitable[T]) -> T:
    """What cannot be loaded is the request's fault: the server goes on as it was."""
    try:
        return await change
    except TensorsmithError as error:
        raise InputError(str(error)) from None
