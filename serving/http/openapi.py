"""The OpenAPI description of a server's routes, for the model that it serves."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from starlette.routing import compile_path

from tensorsmith.serving.http.errors import Schema
from tensorsmith.serving.http.exchange import JSON, Exchange
from tensorsmith.serving.http.routes import Operation, Route
from tensorsmith.version import VERSION

FAILURES = {"4XX": "The request is at fault.", "5XX": "503: nothing ran, so try again. 504: out of time."}


def description_route(name: str, routes: Sequence[Route], *, keyed: bool) -> Route:
    async def show(exchange: Exchange) -> None:
        await exchange.reply_json(_document(name, [*routes, own], keyed))

    own = Route("openapi", "GET", "/openapi.json", show, lambda: Operation("This description."))
    return own


def _document(name: str, routes: Sequence[Route], keyed: bool) -> Schema:
    paths: dict[str, dict[str, Schema]] = {}
    for route in routes:
        _, path, parameters = compile_path(route.path)
        paths.setdefault(path, {})[route.method.lower()] = _operation(route, list(parameters), keyed)
    return {
        "openapi": "3.1.0",
        "info": {"title": f"tensorsmith: {name}", "version": VERSION},
        "paths": paths,
        "components": {"securitySchemes": {"key": {"type": "http", "scheme": "bearer"}} if keyed else {}},
    }


def _operation(route: Route, parameters: Sequence[str], keyed: bool) -> Schema:
    told = route.describe()
    answer = {media: {"schema": schema} for media, schema in told.replies.items()}
    operation: dict[str, Any] = {
        "summary": told.summary,
        "parameters": [
            {"name": name, "in": "path", "required": True, "schema": _text(told.choices.get(name))}
            for name in parameters
        ],
        "responses": {"200": {"description": "The answer.", "content": answer}}
        | {
            status: {"description": meaning, "content": {JSON: {"schema": route.form.schema}}}
            for status, meaning in FAILURES.items()
        },
    }
    if told.body is not None:
        required = bool(told.body.get("required"))
        operation["requestBody"] = {"required": required, "content": {JSON: {"schema": told.body}}}
    if keyed and not route.public:
        operation["security"] = [{"key": []}]
    return operation


def _text(choices: Sequence[str] | None) -> Schema:
    return {"type": "string", "enum": list(choices)} if choices else {"type": "string", "minLength": 1}
