"""An application for Ray Serve: the server on each node, behind a router that keeps a conversation on one of them."""

import asyncio
import hashlib
import json
from collections.abc import AsyncIterator, Mapping
from contextlib import ExitStack, suppress
from typing import Any

import ray
from ray import serve
from ray.serve.config import RequestRouterConfig
from starlette.requests import Request
from starlette.responses import StreamingResponse
from starlette.types import Message, Scope

from forerun.errors import OptionError
from forerun.frontend.settings import MODEL_KEYS, TEXT_KEYS, ModelSettings, ServerArgs
from forerun.ray.fleet import engine_placement, threads_here, with_absolute_paths, working_nodes
from forerun.server import app, launch, limits
from forerun.server.blobs import BlobCache
from forerun.server.errors import ApiError
from forerun.server.sizes import check_body

_SERVER_KEYS = ("api_key", "allow_origin", "allow_host", "max_queue", "full_stats")
_SCOPE_KEYS = ("type", "http_version", "method", "scheme", "path", "query_string", "headers", "client", "server")
_ROUTER = "ray.serve.experimental.consistent_hash_router.ConsistentHashRouter"


def build_app(args: Mapping[str, Any]) -> serve.Application:
    """`args` has the keys of a model and of the server in a file of defaults, and `replicas`."""
    values = {key: _typed(key, value) for key, value in args.items()}
    known = [*(key for key in MODEL_KEYS if key != "keep_alive"), *_SERVER_KEYS, "replicas"]
    if unknown := sorted(values.keys() - known):
        raise OptionError(f"the application has no argument {unknown[0]}; it takes {', '.join(known)}")
    if "model" not in values:
        raise OptionError("the application needs a model, as in model=HuggingFaceTB/SmolLM3-3B")
    server = ServerArgs(**{key: values.pop(key) for key in _SERVER_KEYS if key in values})
    if not ray.is_initialized():  # `serve run` connects only after this call
        ray.init(namespace="serve")
    replicas = values.pop("replicas", None) or len(working_nodes())
    (settings := ModelSettings(str(values["model"]), with_absolute_paths(values))).check()
    servers = serve.deployment(
        _Replica,
        name="Forerun",
        num_replicas=replicas,
        max_replicas_per_node=1,
        max_ongoing_requests=server.max_queue,
        ray_actor_options=engine_placement(),
        request_router_config=RequestRouterConfig(request_router_class=_ROUTER),
    )
    ingress = serve.deployment(
        _Ingress, name="Ingress", max_ongoing_requests=replicas * server.max_queue, ray_actor_options={"num_cpus": 0}
    )
    return ingress.bind(servers.bind(settings, server))


def _typed(key: str, value: Any) -> Any:
    """`serve run` gives every argument as text."""
    if isinstance(value, str) and key not in (*TEXT_KEYS, "api_key", "stop"):
        with suppress(ValueError):
            return json.loads(value)
    return [value] if key == "aliases" and isinstance(value, str) else value


class _Ingress:
    def __init__(self, servers: Any) -> None:
        self._servers, self._store = servers, ray.remote(BlobCache).remote()

    async def __call__(self, request: Request) -> StreamingResponse:
        body = bytearray()
        async for piece in request.stream():
            body += piece
            if len(body) > limits.MAX_BODY_BYTES:
                break  # a replica refuses it
        session = request.headers.get("x-session-id") or await asyncio.to_thread(_conversation_key, bytes(body))
        scope = {key: request.scope.get(key) for key in _SCOPE_KEYS}
        messages = self._servers.options(stream=True, session_id=session).answer.remote(scope, bytes(body), self._store)
        start = await anext(messages)
        response = StreamingResponse((one.get("body", b"") async for one in messages), start["status"])
        response.raw_headers = list(start["headers"])
        return response


class _Replica:
    def __init__(self, settings: ModelSettings, args: ServerArgs) -> None:
        self._stack, own = ExitStack(), ModelSettings(settings.name, {"threads": threads_here()} | settings.values)
        self._service = self._stack.enter_context(launch.serving(own, args, is_default=False))
        self._app = app.build_app(self._service, args)

    async def answer(self, scope: Scope, body: bytes, store: Any) -> AsyncIterator[Message]:
        """The messages of ASGI. When its client leaves, Ray cancels it."""
        self._service.catalog.responses = _SharedBlobs(store)
        received, sent = asyncio.Queue[Message](), asyncio.Queue[Message | None]()
        received.put_nowait({"type": "http.request", "body": body})
        work = asyncio.ensure_future(self._app(scope, received.get, sent.put))
        work.add_done_callback(lambda _: sent.put_nowait(None))
        try:
            while message := await sent.get():
                yield message
        finally:
            work.cancel()

    def check_health(self) -> None:
        self._service.check_alive()

    def __del__(self) -> None:
        self._stack.close()


class _SharedBlobs(BlobCache):
    """Stored responses, which a request to any replica may name."""

    def __init__(self, store: Any) -> None:
        self._store = store

    def put(self, key: str, *parts: bytes) -> None:
        ray.get(self._store.put.remote(key, *parts))

    def get(self, key: str, part: int) -> Any:
        return ray.get(self._store.get.remote(key, part))

    def delete(self, key: str) -> Any:
        return ray.get(self._store.delete.remote(key))


def _conversation_key(body: bytes) -> str:
    """From the first user message, which every later turn repeats. With none, any replica will do."""
    with suppress(ApiError, ValueError, RecursionError, AttributeError, LookupError, TypeError, StopIteration):
        check_body(body)
        fields = json.loads(body)
        turns = fields.get("messages") or fields.get("input") or fields["prompt"]
        first = turns if isinstance(turns, str) else next(one["content"] for one in turns if one.get("role") == "user")
        text = first if isinstance(first, str) else "".join(part.get("text", "") for part in first)
        return hashlib.sha256(ascii(text[:1000]).encode()).hexdigest()
    return ""
