"""The protocol's routes: health, metadata and inference."""

from __future__ import annotations

import asyncio
import reprlib
import time
import unicodedata
from collections.abc import Callable, Iterable

from tensorsmith.serving.calls import Refusal, end_of_wait, expired
from tensorsmith.serving.http.errors import Schema
from tensorsmith.serving.http.exchange import JSON, Exchange
from tensorsmith.serving.http.routes import Operation, Route
from tensorsmith.serving.inference import schemas
from tensorsmith.serving.inference.reading import JSON_LENGTH, Reader
from tensorsmith.serving.inference.tensors import datatype_of
from tensorsmith.serving.inference.writing import PIECE, write_reply
from tensorsmith.serving.service import Service
from tensorsmith.serving.traffic.repeats import remembering
from tensorsmith.signature import TensorSpec
from tensorsmith.version import VERSION

BINARY = "application/octet-stream"
LENGTH_HEADER = JSON_LENGTH.lower().encode()


def inference_routes(service: Service) -> list[Route]:
    model = _Model(service)

    def plain(summary: str, reply: Schema) -> Callable[[], Operation]:
        return lambda: Operation(summary, replies={JSON: reply}, choices=model.choices())

    flag: Schema = {"type": "boolean"}
    live = plain("200 while the server answers.", schemas.record({"live": flag}))
    ready = plain("200 while it wants requests, and 503 once it drains.", schemas.record({"ready": flag}))
    model_ready = plain("As /v2/health/ready.", schemas.record({"name": schemas.STRING, "ready": flag}))
    routes = [
        Route(
            "metadata", "GET", "/v2", _show_server, plain("The server and its extensions.", schemas.SERVER)
        ),
        Route("health", "GET", "/v2/health/live", _show_live, live, public=True),
        Route("health", "GET", "/v2/health/ready", model.show_ready, ready, public=True),
    ]
    for path in ("/v2/models/{model}", "/v2/models/{model}/versions/{version}"):
        routes += [
            Route("infer", "POST", f"{path}/infer", model.infer, model.describe_infer, work=True),
            Route(
                "metadata", "GET", path, model.show, plain("The model's inputs and outputs.", schemas.MODEL)
            ),
            Route("health", "GET", f"{path}/ready", model.show_ready, model_ready, public=True),
        ]
    return routes


def require_model(service: Service, name: str) -> None:
    if name != service.name and unicodedata.normalize("NFC", name) != service.name:
        raise Refusal(404, f"unknown model {reprlib.repr(name)}. Use the name in the artifact's recipe")


async def _show_server(exchange: Exchange) -> None:
    await exchange.reply_json(
        {"name": "tensorsmith", "version": VERSION, "extensions": ["binary_tensor_data", "parameters"]}
    )


async def _show_live(exchange: Exchange) -> None:
    await exchange.reply_json({"live": True})


class _Model:
    def __init__(self, service: Service) -> None:
        self._service = service
        self._reader = Reader(service.release().manifest)
        cache = service.config.cache
        self._read = remembering(self._reader.read) if cache and cache.results else self._reader.read

    async def infer(self, exchange: Exchange) -> None:
        service, params = self._service, exchange.params
        require_model(service, params["model"])
        call, wanted = self._read(
            await exchange.read(), exchange.headers.get(LENGTH_HEADER), exchange.start, exchange.deadline
        )
        call.version = params.get("version")
        # The loop's own clock counts whole milliseconds.
        if time.perf_counter() - exchange.arrived >= call.deadline - exchange.start:
            raise expired(started=False)
        if service.gate.crowded:
            exchange.deadline = end_of_wait(exchange.connection.loop.time(), call.deadline)
        if not service.releases.canary:
            exchange.version = service.releases.stable.version
        await exchange.enter()
        answer = await service.infer(call)
        exchange.version = answer.version
        if sum([array.size for array in answer.outputs.values()]) <= PIECE:
            body, length = write_reply(service.name, call.id, answer, wanted)
        else:
            body, length = await asyncio.to_thread(write_reply, service.name, call.id, answer, wanted)
        if length is None:
            await exchange.reply(body)
        else:
            await exchange.reply(body, BINARY, headers=[(LENGTH_HEADER, b"%d" % length)])

    async def show(self, exchange: Exchange) -> None:
        require_model(self._service, exchange.params["model"])
        version = exchange.params.get("version")
        release = self._service.release(version)
        await exchange.reply_json(
            {
                "name": self._service.name,
                "versions": [version] if version else self.choices()["version"],
                "platform": f"tensorsmith_{release.engine.target}",
                "inputs": _tensors(release.manifest.signature.inputs),
                "outputs": _tensors(release.manifest.signature.outputs),
            }
        )

    async def show_ready(self, exchange: Exchange) -> None:
        named = {}
        if name := exchange.params.get("model"):
            require_model(self._service, name)
            self._service.release(exchange.params.get("version"))
            named = {"name": self._service.name}
        if not self._service.ready:
            raise Refusal(503, "the server is stopping. Try another")
        await exchange.reply_json({**named, "ready": True})

    def choices(self) -> dict[str, list[str]]:
        versions = [each.version for each in self._service.releases.serving()]
        return {"model": [self._service.name], "version": list(dict.fromkeys(versions))}

    def describe_infer(self) -> Operation:
        release = self._service.release()
        signature, inputs = release.manifest.signature, self._reader.inputs.values()
        return Operation(
            f"Runs the model. Binary tensors follow the JSON, whose length the header {JSON_LENGTH} then gives.",
            schemas.request_schema(self._service.name, signature, inputs, release.engine.list_adapters()),
            {JSON: schemas.reply_schema(signature), BINARY: {}},
            self.choices(),
        )


def _tensors(specs: Iterable[TensorSpec]) -> list[object]:
    return [
        {
            "name": spec.name,
            "datatype": datatype_of(spec),
            "shape": [size if isinstance(size, int) else -1 for size in spec.shape],
        }
        for spec in specs
    ]
