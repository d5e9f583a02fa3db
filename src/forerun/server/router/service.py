"""Passes each request to the process of the model that it names."""

import asyncio
import secrets
import tempfile
import threading
import time
from collections.abc import Iterator
from contextlib import suppress
from multiprocessing.managers import BaseManager

import httpx
from prometheus_client import CollectorRegistry, Gauge, Metric, ProcessCollector, generate_latest
from prometheus_client.parser import text_string_to_metric_families
from starlette.requests import Request
from starlette.responses import Response
from starlette.types import Send

from forerun.frontend.settings import ServerArgs, Settings
from forerun.server.errors import ApiError, Json
from forerun.server.metrics import refusals
from forerun.server.protocols.base import Route
from forerun.server.protocols.ollama.writer import without_reply
from forerun.server.reading import envelope_of
from forerun.server.relay import Relay, call, pass_back, passed_headers
from forerun.server.request_log import WAITED, entry_of
from forerun.server.router.offers import Offer, Offers
from forerun.server.router.pool import Pool
from forerun.server.router.process import Worker
from forerun.utils.durations import check_duration
from forerun.utils.names import plain_name

_METRICS_SECONDS = 5


class Router:
    def __init__(self, settings: Settings, args: ServerArgs) -> None:
        key = secrets.token_hex(32)
        self._authorization = {"authorization": f"Bearer {key}"}
        self._folder = tempfile.TemporaryDirectory(prefix="forerun-", ignore_cleanup_errors=True)
        self.catalog = Offers(settings, lambda: self._pool.loaded())
        server = {"api_key": [key], "max_queue": args.max_queue, "full_stats": args.full_stats}
        self._pool: Pool = Pool(
            args, {"folder": self._folder.name, "server": server, "responses": self._share_responses(key)}
        )
        self._registry = CollectorRegistry()
        ProcessCollector(registry=self._registry)
        self.refused = refusals(self._registry)
        Gauge("forerun_loaded_models", "Models in memory", registry=self._registry).set_function(
            lambda: len(self._pool.ready)
        )
        self._failure: ApiError | None = None

    def _share_responses(self, key: str) -> int:
        """They are kept here, so that they outlast a model's process. Returns the port for the workers."""

        class Manager(BaseManager):
            pass

        Manager.register("responses", lambda: self.catalog.responses)
        server = Manager(("127.0.0.1", 0), key.encode()).get_server()
        threading.Thread(target=server.serve_forever, name="forerun-responses", daemon=True).start()
        assert isinstance(server.address, tuple)
        return server.address[1]

    async def answer(self, route: Route, request: Request) -> Response:
        envelope, entry = await envelope_of(request), entry_of(request.scope)
        keep_alive = None if envelope.keep_alive is None else check_duration("keep_alive", envelope.keep_alive)
        if keep_alive == 0 and envelope.is_empty and route.path in ("/api/chat", "/api/generate"):
            entry.model = name = await self._unload(envelope.model)
            return Json(without_reply(name, route.path == "/api/chat", "unload"))
        offer = self.catalog.at_hand(envelope.model) or await asyncio.to_thread(self.catalog.find, envelope.model)
        entry.model, body = offer.settings.name, await request.body()
        return Relay(lambda send: self._relay(request, body, offer, keep_alive, send))

    async def _unload(self, asked: str | None) -> str:
        """Even one whose files have gone. The default model does not stand in for another name."""
        loaded = (
            one for one in self._pool.ready if plain_name(asked or "") in map(plain_name, one.offer.settings.names)
        )
        worker = next(loaded, None)
        name = worker.name if worker else (await asyncio.to_thread(self.catalog.find, asked, False)).settings.name
        await self._pool.unload(name)
        return name

    async def _relay(self, request: Request, body: bytes, offer: Offer, keep_alive: float | None, send: Send) -> None:
        path, entry, began = request.scope["path"], entry_of(request.scope), time.monotonic()

        def failure(_: Exception) -> ApiError:
            entry.is_logged = False
            message = f"the process of {offer.settings.name} ended during the reply; the next request loads it again"
            return self._failure or ApiError(message, 500, code="model_crashed")

        for is_last in (False, True):
            async with self._pool.using(offer, keep_alive) as worker:
                headers = passed_headers(request) | self._authorization | {WAITED: str(time.monotonic() - began)}
                try:
                    entry.is_logged = True
                    response = await call("POST", worker.url + path, headers, body)
                except httpx.TransportError as error:
                    if is_last or not _was_refused(error):
                        raise failure(error) from None
                    entry.is_logged = False
                    await self._pool.wait_for_end(worker)  # it died before this request, which so loses nothing
                    continue
                entry.has_failed = bool(await pass_back(response, path, send, failure))
                return

    def check_alive(self) -> None:
        """A model that has failed is loaded again, so there is nothing to check."""

    async def metrics(self) -> bytes:
        """Each loaded model's, under a label."""
        families = {family.name: family for family in self._registry.collect()}
        workers = {worker.name: worker for worker in self._pool.ready}
        for name, text in zip(workers, await asyncio.gather(*map(self._metrics_of, workers.values())), strict=True):
            for family in text_string_to_metric_families(text):
                if not family.name.endswith("_created"):
                    joined = families.setdefault(family.name, Metric(family.name, family.documentation, family.type))
                    joined.samples += [one._replace(labels=one.labels | {"model": name}) for one in family.samples]
        return generate_latest(_Collected(list(families.values())))

    async def _metrics_of(self, worker: Worker) -> str:
        with suppress(httpx.TransportError):  # it is being unloaded
            response = await call("GET", f"{worker.url}/metrics", self._authorization, silence=_METRICS_SECONDS)
            try:
                return (await response.aread()).decode()
            finally:
                await response.aclose()
        return ""

    def begin_shutdown(self) -> None:
        """The workers go on until the requests are over."""

    def fail_all(self, error: ApiError) -> None:
        self._failure = error
        self._pool.fail_all(error)
        for worker in self._pool.ready:
            worker.end_replies()

    async def end_shutdown(self) -> None:
        await self._pool.close()
        self._folder.cleanup()


def _was_refused(error: BaseException | None) -> bool:
    """Any other failure to connect, such as a lack of descriptors, says nothing about the worker."""
    while error and not isinstance(error, ConnectionRefusedError):
        error = error.__cause__ or error.__context__
    return error is not None


class _Collected:
    def __init__(self, families: list[Metric]) -> None:
        self._families = families

    def collect(self) -> Iterator[Metric]:
        return iter(self._families)
