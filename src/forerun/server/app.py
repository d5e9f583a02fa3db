"""The routes."""

import asyncio
import time
from collections.abc import Callable
from importlib.metadata import version
from typing import Any

from fastapi import FastAPI
from fastapi.exceptions import RequestValidationError
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.responses import Response

from forerun.errors import ForerunError
from forerun.server.answer import Answer, PreparedRequest
from forerun.server.chat import prepare_chat
from forerun.server.completions import prepare_completion, prompts_of
from forerun.server.errors import ApiError, Json, api_error
from forerun.server.guards import Guards
from forerun.server.page import chat_page
from forerun.server.protocol import ChatRequest, CompletionRequest, StreamOptions
from forerun.server.runner import Runner
from forerun.server.served_model import ServedModel


def build_app(served: ServedModel, runner: Runner, api_key: str | None, origins: list[str]) -> FastAPI:
    # FastAPI's pages of documentation load scripts from outside.
    app = FastAPI(
        title="Forerun", version=version("forerun"), docs_url=None, redoc_url=None, default_response_class=Json
    )
    card = {"id": served.name, "object": "model", "created": int(time.time()), "owned_by": "forerun"}
    card["max_model_len"] = served.session.max_length

    def refuse(error: Exception) -> Response:
        refusal = api_error(error)
        runner.metrics.refused.labels(refusal.status).inc()
        return refusal.response()

    async def handle(_: Any, error: Exception) -> Response:
        return refuse(error)

    app.add_middleware(Guards, api_key=api_key, refuse=refuse)
    if origins:
        app.add_middleware(CORSMiddleware, allow_origins=origins, allow_methods=["GET", "POST"], allow_headers=["*"])
    for kind in (ApiError, ForerunError, HTTPException, RequestValidationError, Exception):
        app.add_exception_handler(kind, handle)

    async def answer(
        request: ChatRequest | CompletionRequest, prompts: int, plan: Callable[..., PreparedRequest]
    ) -> Response:
        served.check_name(request.model)
        if request.stream_options and not request.stream:
            raise ApiError("stream_options needs stream to be true", param="stream_options")
        runner.check_room(prompts * request.n)
        planned = await asyncio.to_thread(plan, served, request)
        streaming = (request.stream_options or StreamOptions()) if request.stream else None
        return Answer(runner, planned, served.name, streaming)

    @app.post("/v1/chat/completions")
    async def chat(request: ChatRequest) -> Response:
        return await answer(request, 1, prepare_chat)

    @app.post("/v1/completions")
    async def complete(request: CompletionRequest) -> Response:
        return await answer(request, len(prompts_of(request)), prepare_completion)

    @app.get("/v1/models")
    async def models() -> Response:
        return Json({"object": "list", "data": [card]})

    @app.get("/v1/models/{name:path}")
    async def model(name: str) -> Response:
        served.check_name(name)
        return Json(card)

    @app.get("/health")
    @app.head("/health", include_in_schema=False)
    async def health() -> Response:
        runner.check_alive()
        return Json({"status": "ok"})

    @app.get("/metrics")
    async def metrics() -> Response:
        return Response(generate_latest(runner.metrics.registry), media_type=CONTENT_TYPE_LATEST)

    @app.get("/", include_in_schema=False)
    async def page() -> Response:
        return chat_page()

    return app
