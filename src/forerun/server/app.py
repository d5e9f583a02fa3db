"""The web application: each protocol's routes, and the server's own."""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from importlib.metadata import version
from typing import Any

from fastapi import FastAPI
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from pydantic.json_schema import models_json_schema
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import Request
from starlette.responses import Response

from forerun.errors import ForerunError
from forerun.server import limits
from forerun.server.answer import Answer, Writer, until_disconnect
from forerun.server.errors import ApiError, Json, api_error
from forerun.server.guards import Guards
from forerun.server.origins import Hosts, origin_pattern
from forerun.server.page import FILES, page_file
from forerun.server.protocols import PROTOCOLS, protocol_of
from forerun.server.protocols.base import Route
from forerun.server.reading import read_request
from forerun.server.runner import Runner
from forerun.server.served_model import ServedModel
from forerun.structured.allowance import Allowance, Cancelled, check_cancelled, slowness

_SCHEMAS = "#/components/schemas/{model}"


def build_app(
    served: ServedModel,
    runner: Runner,
    api_key: str | Sequence[str] | None,
    origins: Sequence[str],
    hosts: Sequence[str] = (),
) -> FastAPI:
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

    keys = [api_key] if isinstance(api_key, str) else api_key or ()
    app.add_middleware(Guards, keys=keys, hosts=Hosts(hosts), refuse=refuse)
    if origins:
        methods, pattern = ["GET", "POST", "DELETE"], origin_pattern(origins)
        app.add_middleware(CORSMiddleware, allow_origin_regex=pattern, allow_methods=methods, allow_headers=["*"])
    for kind in (ApiError, ForerunError, HTTPException, Exception):
        app.add_exception_handler(kind, handle)
    _add_routes(app, served, runner, routes)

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


def _add_routes(app: FastAPI, served: ServedModel, runner: Runner, routes: list[Route]) -> None:
    """FastAPI would read a body on the event loop. So it is given none, and `/openapi.json` is told of them here."""
    for route in routes:
        described = None
        if route.body:
            schema = {"$ref": _SCHEMAS.format(model=route.body.__name__)}
            described = {"requestBody": {"required": True, "content": {"application/json": {"schema": schema}}}}
        app.add_api_route(route.path, _endpoint(served, runner, route), methods=[route.method], openapi_extra=described)

    def with_bodies(without: Callable[[], dict[str, Any]] = app.openapi) -> dict[str, Any]:
        if not app.openapi_schema:
            _, schemas = models_json_schema(
                [(one.body, "validation") for one in routes if one.body], ref_template=_SCHEMAS
            )
            without().setdefault("components", {}).setdefault("schemas", {}).update(schemas["$defs"])
        return without()

    app.openapi = with_bodies  # type: ignore[method-assign]


def _endpoint(served: ServedModel, runner: Runner, route: Route) -> Callable[..., Awaitable[Response]]:
    """FastAPI reads what a route takes from the annotations."""
    scale = slowness()  # or a slow machine would refuse an ordinary agent's tools

    def prepare(body: bytes, allowance: Allowance) -> Writer | Response:
        assert route.body
        try:
            with allowance.shared():
                request = read_request(route.body, body)
                served.check_name(request.model)
                if request.replies:
                    runner.check_room(request.replies)
                check_cancelled()
                result = route.handle(request)
        except Cancelled:
            return Response()
        return result if isinstance(result, Writer) else Json(result)

    async def post(request: Request) -> Response:
        allowance = Allowance(scale * limits.MAX_PREPARING_SECONDS, scale * limits.MIN_COMPILING_SECONDS)
        work = asyncio.ensure_future(asyncio.to_thread(prepare, await request.body(), allowance))
        leaving = asyncio.ensure_future(until_disconnect(request.receive))
        try:
            await asyncio.wait([work, leaving], return_when=asyncio.FIRST_COMPLETED)
        finally:
            allowance.is_cancelled, is_done = True, work.done()
            work.cancel()
            leaving.cancel()
        result = work.result() if is_done else Response()  # which nobody hears
        return Answer(runner, result, protocol_of(route.path).error_body) if isinstance(result, Writer) else result

    async def post_at_once(request: Request) -> Response:
        with runner.idle.paused():
            return await post(request)

    async def by_name(name: str) -> Response:
        return Json(route.handle(name))

    async def plain() -> Response:
        return Json(route.handle())

    return post_at_once if route.body else by_name if "{name" in route.path else plain
