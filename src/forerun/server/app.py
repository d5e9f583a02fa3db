"""The web application: each protocol's routes, and the server's own."""

import asyncio
from collections.abc import Awaitable, Callable
from importlib.metadata import version

from fastapi import FastAPI
from fastapi.exceptions import RequestValidationError
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import Request
from starlette.responses import Response

from forerun.errors import ForerunError
from forerun.server.answer import Answer, Writer
from forerun.server.errors import ApiError, Json, api_error
from forerun.server.guards import Guards
from forerun.server.page import FILES, page_file
from forerun.server.protocols import PROTOCOLS, protocol_of
from forerun.server.protocols.base import Route
from forerun.server.runner import Runner
from forerun.server.served_model import ServedModel


def build_app(served: ServedModel, runner: Runner, api_key: str | None, origins: list[str]) -> FastAPI:
    # FastAPI's pages of documentation load scripts from outside.
    app = FastAPI(
        title="Forerun", version=version("forerun"), docs_url=None, redoc_url=None, default_response_class=Json
    )
    routes = [route for protocol in PROTOCOLS for route in protocol.routes(served)]
    paths = dict.fromkeys([*(route.path.replace(":path", "") for route in routes), "/health", "/metrics", "/"])

    def refuse(path: str, error: Exception) -> Response:
        refusal = api_error(error)
        if isinstance(error, HTTPException) and error.status_code == 404:
            refusal = ApiError(f"there is no such route; this server has {', '.join(paths)}", 404)
        runner.metrics.refused.labels(refusal.status).inc()
        return refusal.response(protocol_of(path).error_body)

    async def handle(request: Request, error: Exception) -> Response:
        return refuse(request.scope["path"], error)

    app.add_middleware(Guards, api_key=api_key, refuse=refuse)
    if origins:
        methods = ["GET", "POST", "DELETE"]
        app.add_middleware(CORSMiddleware, allow_origins=origins, allow_methods=methods, allow_headers=["*"])
    for kind in (ApiError, ForerunError, HTTPException, RequestValidationError, Exception):
        app.add_exception_handler(kind, handle)
    for route in routes:
        app.add_api_route(route.path, _endpoint(served, runner, route), methods=[route.method])

    @app.get("/health")
    @app.head("/health", include_in_schema=False)
    async def health() -> Response:
        runner.check_alive()
        return Json({"status": "ok"})

    @app.get("/metrics")
    async def metrics() -> Response:
        return Response(generate_latest(runner.metrics.registry), media_type=CONTENT_TYPE_LATEST)

    async def page(request: Request) -> Response:
        return page_file(request.scope["path"])

    for path in FILES:  # Ollama's clients ask for the head of / to see whether the server is up
        app.add_route(path, page, ["GET", "HEAD"], include_in_schema=False)
    return app


def _endpoint(served: ServedModel, runner: Runner, route: Route) -> Callable[..., Awaitable[Response]]:
    """FastAPI reads what a route takes from the annotations."""

    async def post(request: route.body) -> Response:  # type: ignore[name-defined]
        served.check_name(request.model)
        if request.replies:
            runner.check_room(request.replies)
        result = await asyncio.to_thread(route.handle, request)
        return (
            Answer(runner, result, protocol_of(route.path).error_body) if isinstance(result, Writer) else Json(result)
        )

    async def by_name(name: str) -> Response:
        return Json(route.handle(name))

    async def plain() -> Response:
        return Json(route.handle())

    return post if route.body else by_name if "{name" in route.path else plain
