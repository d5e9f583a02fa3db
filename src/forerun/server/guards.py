"""What every request meets before its route: the key or the check of its host, and the limits on its body."""

import asyncio
import hmac
import time
from collections.abc import Callable, Sequence

from starlette.datastructures import Headers, MutableHeaders
from starlette.responses import Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from forerun.server.errors import ApiError
from forerun.server.limits import MAX_BODY_BYTES, MAX_SILENT_SECONDS, MIN_BYTES_PER_SECOND
from forerun.server.origins import Hosts, is_loopback
from forerun.server.page import FILES
from forerun.server.protocols import protocol_of
from forerun.server.upstream import Upstream

_OPEN_PATHS = {"/health", *FILES}


class Guards:
    def __init__(
        self,
        app: ASGIApp,
        keys: Sequence[str],
        hosts: Hosts,
        upstream: Upstream | None,
        refuse: Callable[[str, Exception], Response],
    ) -> None:
        self._app, self._keys, self._hosts, self._refuse = app, keys, hosts, refuse
        self._upstream = upstream

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        headers = Headers(scope=scope)
        try:
            if self._upstream:
                self._upstream.check_loop(headers)
            if not self._keys:
                self._check_host(scope, headers)
            elif scope["path"] not in _OPEN_PATHS:
                self._check_key(headers)
            if body := await _read_body(headers, receive):
                _check_type(scope, headers)
        except ApiError as error:
            return await self._refuse(scope["path"], error)(scope, receive, send)
        if body is None:
            return None
        unread: list[Message] = [{"type": "http.request", "body": body}]

        async def replay() -> Message:
            return unread.pop() if unread else await receive()

        return await self._app(scope, replay, send)

    def _check_host(self, scope: Scope, headers: Headers) -> None:
        """On loopback, nothing else stands between a web page and the server."""
        host = headers.get("host", "localhost")
        if scope.get("server") and is_loopback(scope["server"][0]) and not self._hosts.allows(host):
            remedy = "call it as localhost, or start it with --allow-host for that name, or with --api-key"
            raise ApiError(f"the host {host!a:.80} is not this server's; {remedy}", 403, code="host_not_allowed")

    def _check_key(self, headers: Headers) -> None:
        scheme, _, bearer = headers.get("authorization", "").partition(" ")
        given = [bearer if scheme.lower() == "bearer" else "", headers.get("x-api-key", "")]
        if not any(
            hmac.compare_digest(one.strip().encode("latin-1"), key.encode()) for one in given for key in self._keys
        ):
            message = "the API key is missing or wrong; send it as Authorization: Bearer KEY, or as x-api-key: KEY"
            raise ApiError(message, 401, code="invalid_api_key", headers={"WWW-Authenticate": "Bearer"})


def _check_type(scope: Scope, headers: Headers) -> None:
    """A web page can send any type but JSON without the browser asking first. The browser then names its origin."""
    if headers.get("content-type", "").partition(";")[0].strip().lower() != "application/json":
        if "origin" in headers or not protocol_of(scope["path"]).takes_any_content_type:
            raise ApiError("the body must be sent with Content-Type: application/json")
        MutableHeaders(scope=scope)["content-type"] = "application/json"


async def _read_body(headers: Headers, receive: Receive) -> bytes | None:
    """None if the client has left."""
    body, is_too_large = bytearray(), int(headers.get("content-length", 0)) > MAX_BODY_BYTES
    began = time.monotonic()
    while not is_too_large:
        behind = max(time.monotonic() - began - len(body) / MIN_BYTES_PER_SECOND, 0)
        try:
            message = await asyncio.wait_for(receive(), MAX_SILENT_SECONDS - behind)
        except TimeoutError:
            reason = f"the body came too slowly, or no more of it came for {MAX_SILENT_SECONDS} seconds"
            raise ApiError(reason, 408, headers={"Connection": "close"}) from None
        if message["type"] == "http.disconnect":
            return None
        body += message.get("body", b"")
        is_too_large = len(body) > MAX_BODY_BYTES
        if not (is_too_large or message.get("more_body")):
            return bytes(body)
    raise ApiError(f"the body is over the limit of {MAX_BODY_BYTES} bytes", 413, code="request_too_large")
