"""The web application: each protocol's routes, and the server's own. A `Service` does the work behind them."""

import asyncio
import functools
from collections.abc import Awaitable, Callable
from contextlib import suppress
from importlib.metadata import version
from typing import Any, Protocol

from fastapi import FastAPI
from prometheus_client import CONTENT_TYPE_LATEST, Counter
from pydantic.json_schema import models_json_schema
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import Request
from starlette.responses import Response

from forerun.errors import ForerunError
from forerun.frontend.settings import ServerArgs
from forerun.server.catalog import Catalog
from forerun.server.errors import ApiError, Json, api_error
from forerun.server.guards import Guards
from forerun.server.origins import DESKTOP_ORIGINS, Hosts, origin_pattern
from forerun.server.page import FILES, page_file
from forerun.server.protocols import ROUTES, protocol_of
from forerun.server.protocols.base import Route
from forerun.server.reading import envelope_of, read_request
from forerun.server.reply import Fields
from forerun.server.request_log import RequestLog
from forerun.server.upstream import ONLY_UPSTREAM, Upstream

_SCHEMAS = "#/components/schemas/{model}"
_DESCRIBING_THREADS = 2  # they may wait for a child process, and must leave threads for replies
_PATHS = list(dict.fromkeys([*(route.path.replace(":path", "") for route in ROUTES), "/health", "/metrics", "/"]))

Endpoint = Callable[[Request], Awaitable[Response]]


class Service(Protocol):
    """One model in this process, or the router."""

    @property
    def catalog(self) -> Catalog: ...

    @property
    def refused(self) -> Counter: ...

    async def answer(self, route: Route, request: Request) -> Response:
        """For a route that needs a model."""

    def check_alive(self) -> None: ...

    async def metrics(self) -> bytes: ...

    def begin_shutdown(self) -> None: ...

    def fail_all(self, error: ApiError) -> None:
        """The requests that a shutdown cannot wait for."""

    async def end_shutdown(self) -> None: ...


def build_app(service: Service, args: ServerArgs) -> FastAPI:
    # FastAPI's pages of documentation load scripts from outside.
    app = FastAPI(
        title="Forerun", version=version("forerun"), docs_url=None, redoc_url=None, default_response_class=Json
    )
    upstream = Upstream(args.upstream, args.upstream_key) if args.upstream else None

    def refuse(path: str, error: Exception) -> Response:
        refusal = api_error(error)
        if isinstance(error, HTTPException) and error.status_code == 404:
            refusal = ApiError(f"there is no such route; this server has {', '.join(_PATHS)}", 404)
        service.refused.labels(refusal.status).inc()
        return refusal.response(protocol_of(path).error_body)

    async def handle(request: Request, error: Exception) -> Response:
        return refuse(request.scope["path"], error)

    app.add_middleware(
        Guards, keys=args.api_key or (), hosts=Hosts(args.allow_host or ()), upstream=upstream, refuse=refuse
    )
    methods, pattern = ["GET", "POST", "DELETE"], origin_pattern([*DESKTOP_ORIGINS, *(args.allow_origin or ())])
    app.add_middleware(CORSMiddleware, allow_origin_regex=pattern, allow_methods=methods, allow_headers=["*"])
    app.add_middleware(RequestLog, paths=[*_PATHS, *(path for _, path in ONLY_UPSTREAM), *FILES])
    for kind in (ApiError, ForerunError, HTTPException, Exception):
        app.add_exception_handler(kind, handle)
    _add_routes(app, functools.partial(_endpoint, service, upstream, asyncio.Semaphore(_DESCRIBING_THREADS)))
    for (method, path), reason in ONLY_UPSTREAM.items():
        app.add_route(path, _only_upstream(upstream, reason), [method], include_in_schema=False)

    @app.get("/health")
    @app.head("/health", include_in_schema=False)
    async def health() -> Response:
        service.check_alive()
        return Json({"status": "ok"})

    @app.get("/metrics")
    async def metrics() -> Response:
        return Response(await service.metrics(), media_type=CONTENT_TYPE_LATEST)

    async def page(request: Request) -> Response:
        return page_file(request.scope["path"])

    for path in FILES:  # Ollama's clients ask for the head of / to see whether the server is up
        app.add_route(path, page, ["GET", "HEAD"], include_in_schema=False)
    return app


def _add_routes(app: FastAPI, endpoint: Callable[[Route], Endpoint]) -> None:
    """FastAPI would read a body on the event loop. So it is given none, and `/openapi.json` is told of them here."""
    for route in ROUTES:
        described: Fields = {}
        if route.body:
            schema = {"$ref": _SCHEMAS.format(model=route.body.__name__)}
            described = {"requestBody": {"required": True, "content": {"application/json": {"schema": schema}}}}
        elif name := route.path.partition("{")[2].rstrip("}").removesuffix(":path"):
            described = {"parameters": [{"name": name, "in": "path", "required": True, "schema": {"type": "string"}}]}
        app.add_api_route(route.path, endpoint(route), methods=[route.method], openapi_extra=described)

    def with_bodies(without: Callable[[], dict[str, Any]] = app.openapi) -> dict[str, Any]:
        if not app.openapi_schema:
            _, schemas = models_json_schema(
                [(one.body, "validation") for one in ROUTES if one.body], ref_template=_SCHEMAS
            )
            without().setdefault("components", {}).setdefault("schemas", {}).update(schemas["$defs"])
        return without()

    app.openapi = with_bodies  # type: ignore[method-assign]


def _endpoint(service: Service, upstream: Upstream | None, describing: asyncio.Semaphore, route: Route) -> Endpoint:
    def describe(request: Request, body: bytes) -> Any:
        given = [read_request(route.body, body)] if route.body else request.path_params.values()
        return route.handle(service.catalog, *given)

    async def own(request: Request) -> Response:
        if route.needs_model:
            return await service.answer(route, request)
        async with describing:
            fields = await asyncio.to_thread(describe, request, await request.body())
        return Json(await upstream.joined(fields, route.lists, request) if upstream and route.lists else fields)

    async def own_or_upstream(request: Request) -> Response:
        """A name goes to a model of ours, or else to one that the upstream lists, or else to the default."""
        assert upstream
        name = (await envelope_of(request)).model if route.body else request.path_params.get("model")
        if not name or await asyncio.to_thread(service.catalog.has, name):
            return await own(request)
        if (is_theirs := await upstream.has(name, request)) is True:
            return upstream.relay(request, await request.body())
        if isinstance(is_theirs, ApiError) and not (upstream.has_listed and await asyncio.to_thread(has_default, name)):
            message = f"Forerun does not serve {name:.80}, and {is_theirs.message}"
            raise ApiError(message, is_theirs.status, code=is_theirs.code)
        return await own(request)

    def has_default(name: str) -> bool:
        with suppress(ApiError):
            return bool(service.catalog.card(name))
        return False

    return own_or_upstream if upstream else own


def _only_upstream(upstream: Upstream | None, reason: str) -> Endpoint:
    async def endpoint(request: Request) -> Response:
        if upstream is None:
            remedy = "run Ollama or llama-server on another port, and start Forerun with --upstream URL to pass this on"
            raise ApiError(f"{reason}; {remedy}", 501, code="not_supported")
        return upstream.relay(request, await request.body())

    return endpoint
