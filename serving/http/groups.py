"""Every group of routes. Each gives those that suit the artifact and the configuration, which may be none."""

from __future__ import annotations

from tensorsmith.serving.http.admin import admin_routes
from tensorsmith.serving.http.openapi import description_route
from tensorsmith.serving.http.routes import Route
from tensorsmith.serving.http.scraping import metrics_routes
from tensorsmith.serving.inference.routes import inference_routes
from tensorsmith.serving.openai.routes import openai_routes
from tensorsmith.serving.service import Service
from tensorsmith.serving.traffic.routes import traffic_routes

GROUPS = (inference_routes, admin_routes, metrics_routes, openai_routes, traffic_routes)


def routes_of(service: Service, *, keyed: bool) -> list[Route]:
    routes = [route for group in GROUPS for route in group(service)]
    return [*routes, description_route(service.name, routes, keyed=keyed)]
