"""The routes: listing the models, and the two that generate."""

from __future__ import annotations

import asyncio
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial

from tensorsmith.runtime.engine import Engine, decoder_of
from tensorsmith.serving.calls import Refusal, expired
from tensorsmith.serving.config.sections import Limits
from tensorsmith.serving.gate import Gate
from tensorsmith.serving.http.bodies import parse_object
from tensorsmith.serving.http.errors import Schema
from tensorsmith.serving.http.exchange import EVENTS, JSON, Exchange
from tensorsmith.serving.http.routes import Operation, Route
from tensorsmith.serving.openai import models, schemas
from tensorsmith.serving.openai.errors import FORM
from tensorsmith.serving.openai.job import Job
from tensorsmith.serving.openai.order import Order, chat_order, completion_order
from tensorsmith.serving.openai.parameters import ChatParameters, CompletionParameters, Parameters
from tensorsmith.serving.openai.replies import ChatReply, CompletionReply, Reply
from tensorsmith.serving.release import Release
from tensorsmith.serving.service import Service

TEXT_THREADS = 4
"""They tokenize, wait for the chat template and write whole answers."""
MOST_DESCRIBED = 100
MOST_IN_EVENT = 16
"""Tokens. An event costs the `openai` package three times what a token costs this server."""
BETWEEN_EVENTS = b"\n\ndata: "


@dataclass(frozen=True)
class Kind:
    """What differs between the two routes that generate."""

    name: str
    path: str
    summary: str
    parameters: type[Parameters]
    order: Callable[[object, Engine, Limits], Order]
    reply: type[Reply]
    answer: Schema


KINDS = (
    Kind(
        "completions",
        "/v1/completions",
        "Continues prompts.",
        CompletionParameters,
        completion_order,
        CompletionReply,
        schemas.COMPLETION,
    ),
    Kind(
        "chat",
        "/v1/chat/completions",
        "Answers a conversation.",
        ChatParameters,
        chat_order,
        ChatReply,
        schemas.CHAT,
    ),
)


def openai_routes(service: Service) -> list[Route]:
    own = _Handlers(service)
    listing = Operation("A decoder and its adapters.", replies={JSON: schemas.MODELS})
    return [
        Route("models", "GET", "/v1/models", own.list_models, lambda: listing, FORM),
        Route("models", "GET", "/v1/models/{model:path}", own.show_model, own.describe_model, FORM),
        *(
            Route(
                kind.name,
                "POST",
                kind.path,
                partial(own.generate, kind),
                partial(own.describe, kind),
                FORM,
                work=True,
            )
            for kind in KINDS
        ),
    ]


class _Handlers:
    def __init__(self, service: Service) -> None:
        self._service = service
        self._limits = service.config.limits
        self._created = int(time.time())
        self._threads = ThreadPoolExecutor(TEXT_THREADS, "tensorsmith text")

    async def list_models(self, exchange: Exchange) -> None:
        engine = self._release(exchange, 404).engine
        found = [models.describe(name, engine, self._created) for name in models.names(engine)]
        await exchange.reply_json({"object": "list", "data": found})

    async def show_model(self, exchange: Exchange) -> None:
        engine, name = self._release(exchange, 404).engine, exchange.params["model"]
        models.adapter_for(name, engine)
        await exchange.reply_json(models.describe(name, engine, self._created))

    async def generate(self, kind: Kind, exchange: Exchange) -> None:
        body = await exchange.read()
        deadline = exchange.start + self._limits.generation_timeout
        exchange.deadline = min(exchange.deadline, deadline)
        await exchange.enter()
        release, loop = self._release(exchange, 400), asyncio.get_running_loop()
        with Job(release, deadline, partial(self._time_first_token, exchange)) as job:
            try:
                async with asyncio.timeout_at(deadline):
                    reply = await loop.run_in_executor(self._threads, self._start, kind, body, release, job)
            except TimeoutError:
                raise expired(started=False) from None
            if reply.streamed:
                await _stream(exchange, job, reply, self._service.gate)
            else:
                await job.finish()
                await exchange.reply(await loop.run_in_executor(self._threads, reply.whole, job.streams))

    def describe_model(self) -> Operation:
        return Operation("One model.", replies={JSON: schemas.MODEL}, choices={"model": self._some_names()})

    def describe(self, kind: Kind) -> Operation:
        body = schemas.body_schema(kind.parameters, self._some_names())
        return Operation(kind.summary, body, {JSON: kind.answer, EVENTS: {}})

    def _some_names(self) -> list[str]:
        return models.names(self._service.release().engine)[:MOST_DESCRIBED]

    def _release(self, exchange: Exchange, status_without_decoder: int) -> Release:
        release = self._service.release()
        exchange.version = release.version
        if not release.manifest.decoder:
            name = self._service.name
            raise Refusal(
                status_without_decoder,
                f"{name!r} is not a decoder (a causal language model), so it cannot generate. "
                f"Use /v2/models/{name}/infer",
            )
        return release

    def _start(self, kind: Kind, body: bytes, release: Release, job: Job) -> Reply:
        order = kind.order(parse_object(body), release.engine, self._limits)
        job.start(order.start(release.engine), every_token=order.parameters.stream)
        return kind.reply(order, decoder_of(release.engine).tokenizer, release.version)

    def _time_first_token(self, exchange: Exchange) -> None:
        self._service.metrics.first_token.observe(time.perf_counter() - exchange.arrived)


async def _stream(exchange: Exchange, job: Job, reply: Reply, gate: Gate) -> None:
    """Whatever is ready goes out in one write. Among other requests, tokens that leave together share events."""
    done = False
    while not done:
        pieces = await job.pieces(MOST_IN_EVENT if gate.inside > 1 else 1)
        chunks = [chunk for index, piece in pieces if (chunk := reply.chunk(index, piece))]
        if done := job.exhausted:
            chunks += reply.ending(job.streams)
        if chunks:
            await exchange.event(BETWEEN_EVENTS.join(chunks))
        if job.behind:
            await asyncio.sleep(0)
