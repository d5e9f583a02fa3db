"""Answers requests with the one model that this process has loaded."""

import asyncio

from prometheus_client import generate_latest
from starlette.requests import Request
from starlette.responses import Response

from forerun.server import limits
from forerun.server.answer import Answer, Writer, until_disconnect
from forerun.server.bodies import log_ignored
from forerun.server.errors import ApiError, Json
from forerun.server.protocols import protocol_of
from forerun.server.protocols.base import Route
from forerun.server.reading import read_request
from forerun.server.request_log import WAITED, entry_of
from forerun.server.runner import Runner
from forerun.server.served_model import ServedModel
from forerun.structured.allowance import Allowance, Cancelled, check_cancelled, slowness


class ModelService:
    def __init__(self, served: ServedModel, runner: Runner, is_routed: bool = False) -> None:
        self.catalog, self._runner, self._is_routed, self.refused = served, runner, is_routed, runner.metrics.refused
        self._scale = slowness()  # or a slow machine would refuse an ordinary agent's tools

    async def answer(self, route: Route, request: Request) -> Response:
        (entry := entry_of(request.scope)).model = self.catalog.name
        entry.waited = float(request.headers.get(WAITED, 0)) if self._is_routed else 0.0
        allowance = Allowance(self._scale * limits.MAX_PREPARING_SECONDS, self._scale * limits.MIN_COMPILING_SECONDS)
        with self._runner.idle.paused():
            work = asyncio.ensure_future(asyncio.to_thread(self._prepare, route, await request.body(), allowance))
            leaving = asyncio.ensure_future(until_disconnect(request.receive))
            try:
                await asyncio.wait([work, leaving], return_when=asyncio.FIRST_COMPLETED)
            finally:
                allowance.is_cancelled, is_done = True, work.done()
                work.cancel()
                leaving.cancel()
            result = work.result() if is_done else Response(status_code=499)  # which nobody hears
            if isinstance(result, Writer):
                result.waited = entry.waited
                return Answer(self._runner, result, protocol_of(route.path).error_body)
            return result

    def _prepare(self, route: Route, body: bytes, allowance: Allowance) -> Writer | Response:
        assert route.body
        try:
            with allowance.shared():
                request = read_request(route.body, body)
                self.catalog.check_name(request.model)
                if request.keep_alive is not None and not self._is_routed:
                    log_ignored("keep_alive")
                if request.replies:
                    self._runner.check_room(request.replies)
                check_cancelled()
                result = route.handle(self.catalog, request)
        except Cancelled:
            return Response(status_code=499)
        return result if isinstance(result, Writer) else Json(result)

    def check_alive(self) -> None:
        self._runner.check_alive()

    async def metrics(self) -> bytes:
        return generate_latest(self._runner.metrics.registry)

    def begin_shutdown(self) -> None:
        self._runner.idle.stop()

    def fail_all(self, error: ApiError) -> None:
        self._runner.fail_all(error)

    async def end_shutdown(self) -> None:
        """Whoever started the runner stops it."""
