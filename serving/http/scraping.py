"""The route that Prometheus scrapes."""

from __future__ import annotations

import asyncio

from prometheus_client import generate_latest

from tensorsmith.serving.http.exchange import Exchange
from tensorsmith.serving.http.routes import Operation, Route
from tensorsmith.serving.service import Service

TEXT = "text/plain; version=0.0.4; charset=utf-8"


def metrics_routes(service: Service) -> list[Route]:
    turn = asyncio.Lock()

    async def scrape(exchange: Exchange) -> None:
        # One at a time, since a scrape passes no gate and would otherwise take every thread.
        async with turn:
            text = await asyncio.to_thread(generate_latest, service.metrics.registry)
        await exchange.reply(text, TEXT)

    told = Operation("Prometheus metrics.", replies={"text/plain": {"type": "string"}})
    return [Route("metrics", "GET", "/metrics", scrape, lambda: told)]
