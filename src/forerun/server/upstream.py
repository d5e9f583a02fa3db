"""Another server, Ollama or llama-server, that is given what Forerun does not serve."""

import asyncio
import json
import secrets
from contextlib import suppress
from typing import Any
from urllib.parse import quote

import httpx
from starlette.datastructures import Headers
from starlette.requests import Request
from starlette.types import Send

from forerun.errors import one_line
from forerun.server import limits
from forerun.server.errors import ApiError
from forerun.server.relay import Relay, call, pass_back, passed_headers
from forerun.server.reply import Fields
from forerun.server.request_log import entry_of
from forerun.utils.log import notice, warn
from forerun.utils.names import plain_name

_EMBEDDINGS = "Forerun computes no embeddings and does not rerank"
_STORE = "a request cannot change Forerun's models, as `forerun pull` and `forerun rm` do"
# Each route that only an upstream can answer, and why.
ONLY_UPSTREAM = {
    **{("POST", path): _EMBEDDINGS for path in ("/api/embed", "/api/embeddings", "/embedding")},
    **{
        ("POST", f"{root}/{name}"): _EMBEDDINGS
        for root in ("", "/v1")
        for name in ("embeddings", "rerank", "reranking")
    },
    **{("POST", f"/api/{name}"): _STORE for name in ("pull", "create", "copy")},
    ("DELETE", "/api/delete"): _STORE,
}


class Upstream:
    def __init__(self, url: str, key: str | None = None) -> None:
        self.url, self._key = url, key
        self._mark = f"1.1 forerun-{secrets.token_hex(8)}"  # in the header Via, by which it knows its own requests
        self._names: set[str] = set()  # that it last listed
        self.has_listed = False
        self._failure: ApiError | None = None  # of the last attempt to list them

    def check_loop(self, headers: Headers) -> None:
        if self._mark in headers.get("via", ""):
            raise ApiError("the request has come back to the server that sent it", 508)

    async def has(self, name: str, request: Request) -> bool | ApiError:
        """The error, if that cannot be known."""
        if plain_name(name) not in self._names:
            await self.models("/v1/models", "data", request)
        return plain_name(name) in self._names or self._failure or False

    async def joined(self, own: Fields, field: str, request: Request) -> Fields:
        """If it does not answer, the list has only our own, and a field says why."""
        names = {plain_name(_name_of(one)) for one in own[field]}
        theirs = await self.models(request.scope["path"], field, request)
        joined = own | {field: [*own[field], *(one for one in theirs if plain_name(_name_of(one)) not in names)]}
        return joined | {"upstream_error": self._failure.message} if self._failure else joined

    async def models(self, path: str, field: str, request: Request) -> list[Fields]:
        failure, found = None, []
        try:
            async with asyncio.timeout(limits.UPSTREAM_LISTING_SECONDS):
                found = await self._list(path, field, request)
        except (httpx.TransportError, TimeoutError) as error:
            failure = self._unreachable(error, limits.UPSTREAM_LISTING_SECONDS)
        except ApiError as error:
            failure = error
        if failure and not (self._failure and self._failure.status == failure.status):
            warn(failure.message)
        elif self._failure and not failure:
            notice(f"the upstream {self.url} answers again")
        self._failure = failure
        if field == "data" and not failure:
            self._names, self.has_listed = {plain_name(_name_of(one)) for one in found}, True
        return found

    def relay(self, request: Request, body: bytes) -> Relay:
        path, seconds = request.scope["path"], limits.UPSTREAM_SILENT_SECONDS
        (entry := entry_of(request.scope)).model = "the upstream"

        async def work(send: Send) -> None:
            try:
                headers = passed_headers(request) | self._own_headers(request)
                response = await call(request.method, self.url + quote(path, "/:"), headers, body, seconds)
            except httpx.TransportError as error:
                raise self._unreachable(error, seconds) from None
            await self._check(response)
            entry.has_failed = bool(await pass_back(response, path, send, lambda one: self._unreachable(one, seconds)))

        return Relay(work)

    async def _list(self, path: str, field: str, request: Request) -> list[Fields]:
        await self._check(response := await call("GET", self.url + path, self._own_headers(request)))
        try:
            if response.status_code == 404 and field != "data":  # llama-server has none of Ollama's routes
                return []
            models: Any = json.loads(await response.aread())[field] or []
            return [one for one in models if _name_of(one)]
        except (ValueError, LookupError, TypeError, AttributeError):
            problem = f"gives no list of models at {path} (status {response.status_code})"
            raise ApiError(f"the upstream {self.url} {problem}; check that address", 502) from None
        finally:
            await response.aclose()

    def _own_headers(self, request: Request) -> dict[str, str]:
        via = ", ".join(filter(None, [request.headers.get("via"), self._mark]))
        return {"via": via} | ({"authorization": f"Bearer {self._key}"} if self._key else {})

    async def _check(self, response: httpx.Response) -> None:
        """For the answers that a client would take to be about its own request."""
        status = response.status_code
        if status == 508:
            problem = "leads back to this server; give Ollama or llama-server another port, and name that"
        elif status == 401:
            said = ""
            with suppress(httpx.TransportError):
                said = (await response.aread())[:200].decode("ascii", "replace").strip()
            problem = f"refuses the request ({said!r}); if it has a key, set FORERUN_UPSTREAM_KEY"
        elif 300 <= status < 400:
            problem = "redirects to another address; name that one"
        else:
            return
        await response.aclose()
        raise ApiError(f"the upstream {self.url} {problem}", 508 if status == 508 else 502, code="upstream_error")

    def _unreachable(self, error: Exception, seconds: float) -> ApiError:
        if isinstance(error, TimeoutError | httpx.ReadTimeout | httpx.WriteTimeout):
            return ApiError(
                f"the upstream {self.url} gave no answer for {seconds:g} seconds", 504, code="upstream_error"
            )
        is_down = isinstance(error, httpx.ConnectError | httpx.ConnectTimeout)
        problem = "cannot be reached" if is_down else "broke off its answer"
        message = f"the upstream {self.url} {problem} ({one_line(error)}); check that it is running"
        return ApiError(message, 502, code="upstream_error")


def _name_of(model: Fields) -> str:
    return str(model.get("id") or model.get("name") or "")
