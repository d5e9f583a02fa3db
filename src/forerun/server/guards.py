"""What every request meets before its route: the key, and the limit on its body."""

import asyncio
import hmac
from collections.abc import Callable

from starlette.datastructures import Headers
from starlette.responses import Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from forerun.server.errors import ApiError
from forerun.server.limits import MAX_BODY_BYTES, MAX_SILENT_SECONDS

_OPEN_PATHS = ("/", "/health")


class Guards:
    def __init__(self, app: ASGIApp, api_key: str | None, refuse: Callable[[Exception], Response]) -> None:
        self._app, self._key, self._refuse = app, api_key, refuse

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        headers = Headers(scope=scope)
        try:
            if scope["path"] not in _OPEN_PATHS:
                self._check_key(headers)
            body = await _read_body(headers, receive)
        except ApiError as error:
            return await self._refuse(error)(scope, receive, send)
        if body is None:
            return None
        unread: list[Message] = [{"type": "http.request", "body": body}]

        async def replay() -> Message:
            return unread.pop() if unread else await receive()

        return await self._app(scope, replay, send)

    def _check_key(self, headers: Headers) -> None:
        scheme, _, given = headers.get("authorization", "").partition(" ")
        if self._key and not (
            scheme.lower() == "bearer" and hmac.compare_digest(given.strip().encode("latin-1"), self._key.encode())
        ):
            message = "the API key is missing or wrong; send it as Authorization: Bearer KEY"
            raise ApiError(message, 401, code="invalid_api_key", headers={"WWW-Authenticate": "Bearer"})


async def _read_body(headers: Headers, receive: Receive) -> bytes | None:
    """None if the client has left."""
    body, is_too_large = bytearray(), int(headers.get("content-length", 0)) > MAX_BODY_BYTES
    while not is_too_large:
        try:
            message = await asyncio.wait_for(receive(), MAX_SILENT_SECONDS)
        except TimeoutError:
            reason = f"no more of the body came for {MAX_SILENT_SECONDS} seconds"
            raise ApiError(reason, 408, headers={"Connection": "close"}) from None
        if message["type"] == "http.disconnect":
            return None
        body += message.get("body", b"")
        is_too_large = len(body) > MAX_BODY_BYTES
        if not (is_too_large or message.get("more_body")):
            # A web page can send any other type to this machine without the browser asking first.
            if body and headers.get("content-type", "").partition(";")[0].strip().lower() != "application/json":
                raise ApiError("the body must be sent with Content-Type: application/json")
            return bytes(body)
    raise ApiError(f"the body is over the limit of {MAX_BODY_BYTES} bytes", 413, code="request_too_large")
