"""The ASGI application: finds a request's route, and does around it what all routes share."""

from __future__ import annotations

import asyncio
import logging
import time
from collections.abc import Mapping, Sequence
from functools import lru_cache

import orjson
from starlette.routing import compile_path
from starlette.types import Receive, Scope, Send

from tensorsmith.serving.calls import RETRY_SECONDS, Refusal, Shed, status_of
from tensorsmith.serving.http.errors import PLAIN, message_of
from tensorsmith.serving.http.exchange import Exchange
from tensorsmith.serving.http.keys import Key
from tensorsmith.serving.http.routes import Operation, Route
from tensorsmith.serving.logs import describe, log
from tensorsmith.serving.service import Service

LEFT = 499
"""The status in metrics and logs of a request whose client left."""
KNOWN_PATHS = 128
HEADERS = {401: [(b"www-authenticate", b"Bearer")], 503: [(b"retry-after", b"%d" % RETRY_SECONDS)]}


class App:
    def __init__(self, service: Service, routes: Sequence[Route], key: Key | None) -> None:
        self._service, self._key = service, key
        self._routes = [(compile_path(route.path)[0], route) for route in routes]
        self._find = lru_cache(KNOWN_PATHS)(self._match)
        self._log_requests = service.config.logs.requests
        self.closed = False
        """Whether new work is refused."""
        self.working = 0
        """Requests for work that have not ended."""

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        service = self._service
        route, scope["path_params"] = self._find(scope["method"], scope["path"])
        exchange = Exchange(service, scope, receive, send)
        connection = exchange.connection
        connection.task = asyncio.current_task(connection.loop)
        self.working += route.work
        failure: BaseException | None = None
        status = LEFT
        try:
            try:
                if connection.lost:
                    return
                if self._key and not route.public:
                    self._key.check(exchange.headers)
                if route.work:
                    if self.closed:
                        raise _draining()
                    service.gate.require_room()
                await route.handle(exchange)
                status = exchange.status
            except (Exception, asyncio.CancelledError) as error:
                if connection.lost:
                    return
                failure = _draining() if self.closed and not isinstance(error, Exception) else error
                status = status_of(failure)
                await self._fail(exchange, route, status, failure)
            if exchange.streaming:
                await exchange.end_stream()
        except asyncio.CancelledError:
            connection.transport.abort()
        finally:
            connection.task = None
            self.working -= route.work
            exchange.release()
            seconds = time.perf_counter() - exchange.arrived
            service.metrics.count_request(route.name, status, seconds, exchange.version)
            if self._log_requests or status == 500:
                _log(route, status, seconds, exchange.version, failure)
            # Its traceback holds this frame, and with it the body, until the collector comes.
            failure = None

    async def _fail(self, exchange: Exchange, route: Route, status: int, error: BaseException) -> None:
        if isinstance(error, Shed):
            self._service.metrics.shed.labels(error.reason).inc()
        content = route.form.content(status, message_of(error), error)
        if exchange.streaming:
            await exchange.event(orjson.dumps(content))
        elif not exchange.status:
            await exchange.reply_json(content, status, HEADERS.get(status, ()))

    def _match(self, method: str, path: str) -> tuple[Route, Mapping[str, str]]:
        found = [(route, match) for pattern, route in self._routes if (match := pattern.fullmatch(path))]
        for route, match in found:
            if route.method == ("GET" if method == "HEAD" else method):
                return route, match.groupdict()
        return self._unknown(path, sorted({route.method for route, _ in found})), {}

    def _unknown(self, path: str, allowed: list[str]) -> Route:
        """It fails in the form of the protocol that the path is under."""
        near = (route.form for _, route in self._routes if route.path.split("/")[1:2] == path.split("/")[1:2])
        form = next(near, PLAIN)

        async def refuse(exchange: Exchange) -> None:
            if not allowed:
                raise Refusal(404, "there is no such route. GET /openapi.json lists those of this server")
            error = Refusal(405, f"this route does not take that method. Use {' or '.join(allowed)}")
            allow = [(b"allow", ", ".join(allowed).encode())]
            await exchange.reply_json(form.content(405, str(error), error), 405, allow)

        return Route("unknown", "", "", refuse, lambda: Operation(""), form, public=True)


def _draining() -> Shed:
    return Shed("draining", "the server is stopping. Try another, or try again")


def _log(route: Route, status: int, seconds: float, version: str, failure: BaseException | None) -> None:
    fields = {"route": route.name, "status": status, "seconds": round(seconds, 6), "version": version}
    if failure and status == 500:
        log("request failed", logging.ERROR, **fields, **describe(failure))
    else:
        log("request", logging.INFO, **fields)
