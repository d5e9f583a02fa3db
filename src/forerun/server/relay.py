"""Passes a request to another server, and its answer back as it comes."""

import asyncio
import functools
from collections.abc import Callable, Coroutine, Mapping
from typing import Any

import httpx
from starlette.requests import Request
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from forerun.server.answer import emit, until_disconnect
from forerun.server.errors import ApiError, encode
from forerun.server.protocols import protocol_of

# No others are passed on, so no key or cookie is.
_REQUEST_HEADERS = ("accept", "content-type", "user-agent", "anthropic-version", "anthropic-beta")
_RESPONSE_HEADERS = (b"content-type", b"cache-control", b"retry-after", b"x-accel-buffering")
_CONNECTING_SECONDS = 5


@functools.cache
def _transport() -> httpx.AsyncHTTPTransport:
    """A bare one takes no proxy from the environment, keeps no cookies and follows no redirect."""
    return httpx.AsyncHTTPTransport(limits=httpx.Limits(max_connections=None, max_keepalive_connections=0))


async def call(
    method: str, url: str, headers: Mapping[str, str], body: bytes = b"", silence: float | None = None
) -> httpx.Response:
    """Returns once the answer has begun. The caller closes it."""
    timeout = httpx.Timeout(silence, connect=_CONNECTING_SECONDS).as_dict()
    raw = {name: value.encode("latin-1") for name, value in headers.items()}
    request = httpx.Request(method, url, headers=list(raw.items()), content=body, extensions={"timeout": timeout})  # type: ignore[arg-type]
    return await _transport().handle_async_request(request)


def passed_headers(request: Request) -> dict[str, str]:
    return {name: request.headers[name] for name in _REQUEST_HEADERS if name in request.headers}


async def pass_back(
    response: httpx.Response, path: str, send: Send, failure: Callable[[httpx.TransportError], ApiError]
) -> ApiError | None:
    """If it breaks off, a stream ends with an error event. Any other body is left unfinished, so it shows too."""
    headers = [(name.lower(), value) for name, value in response.headers.raw if name.lower() in _RESPONSE_HEADERS]
    last = b"\n\n"
    try:
        await send({"type": "http.response.start", "status": response.status_code, "headers": headers})
        async for chunk in response.aiter_raw():
            last = (last + chunk[-2:])[-2:]
            await emit(send, chunk)
    except httpx.TransportError as cause:
        error, kind = failure(cause), response.headers.get("content-type", "")
        body = encode({"type": "error"} | protocol_of(path).error_body(error))
        if kind.startswith("text/event-stream"):
            await emit(send, b"\n\n" * (last != b"\n\n") + b"event: error\ndata: %s\n\n" % body, more=False)
        elif kind.startswith("application/x-ndjson"):
            await emit(send, b"\n" * (not last.endswith(b"\n")) + body + b"\n", more=False)
        return error
    finally:
        await response.aclose()
    await emit(send, b"", more=False)
    return None


class Relay(Response):
    """Does the work of answering, and gives it up if the client leaves."""

    def __init__(self, work: Callable[[Send], Coroutine[Any, Any, None]]) -> None:
        super().__init__()
        self._work = work

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        is_whole = False

        async def send_noting_end(message: Any) -> None:
            nonlocal is_whole
            is_whole = message["type"] == "http.response.body" and not message.get("more_body")
            await send(message)

        work, leaving = asyncio.create_task(self._work(send_noting_end)), asyncio.create_task(until_disconnect(receive))
        try:
            await asyncio.wait([work, leaving], return_when=asyncio.FIRST_COMPLETED)
            if work.done() or is_whole:  # the end of an answer looks like a disconnection too
                await work
        except asyncio.CancelledError:
            pass  # the server was stopped by force, and uvicorn would print a traceback
        finally:
            work.cancel()
            leaving.cancel()
