"""Runs a request and sends its answer, whole or as events. Both are made from the same pieces."""

import asyncio
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Callable, Iterable

from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from forerun.frontend.request import RequestState
from forerun.server.errors import ApiError, Json, api_error, encode
from forerun.server.reply import Fields
from forerun.server.runner import Job, Runner, Update

_HEARTBEAT_SECONDS = 15  # a client gives up on a silent stream, and a long prompt takes minutes


class Writer(ABC):
    """Puts the replies to a request that has passed every check into one route's shape."""

    media_type = "text/event-stream; charset=utf-8"
    ending = b""  # of a stream

    def __init__(self, choices: list[RequestState], streams: bool) -> None:
        self.choices, self.streams = choices, streams

    def opening(self) -> Iterable[Fields]:
        return ()

    @abstractmethod
    def write(self, update: Update) -> Iterable[Fields]: ...

    def heartbeat(self) -> Iterable[Fields]:
        return ()

    def closing(self) -> Iterable[Fields]:
        return ()

    @abstractmethod
    def failure(self, error: ApiError) -> Fields:
        """The event that ends a broken stream."""

    @abstractmethod
    def whole(self) -> Fields:
        """After all the events, which were then not sent."""

    def frame(self, event: Fields) -> bytes:
        return b"event: %s\ndata: %s\n\n" % (event["type"].encode(), encode(event))


class Answer(Response):
    def __init__(self, runner: Runner, writer: Writer, error_body: Callable[[ApiError], Fields]) -> None:
        super().__init__()
        self._writer, self._error_body, self._job = writer, error_body, Job(writer.choices)
        runner.submit(self._job)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        sending = self._send_events(send) if self._writer.streams else self._send_whole(scope, receive, send)
        tasks = [asyncio.ensure_future(sending), asyncio.ensure_future(_until_disconnect(receive))]
        try:
            done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
            for task in done:
                task.result()
        except asyncio.CancelledError:
            pass  # the server was stopped by force, and uvicorn would print a traceback
        finally:
            self._job.is_cancelled = True
            for task in tasks:
                task.cancel()

    async def whole(self) -> Fields:
        async for _ in self._events():
            pass
        return self._writer.whole()

    async def _events(self) -> AsyncIterator[Fields]:
        writer = self._writer
        for event in writer.opening():
            yield event
        while True:
            try:
                async with asyncio.timeout(_HEARTBEAT_SECONDS):
                    update = await self._job.updates.get()
            except TimeoutError:
                for event in writer.heartbeat():
                    yield event
                continue
            if isinstance(update, Exception):
                raise update
            for event in writer.write(update) if update else writer.closing():
                yield event
            if update is None:
                return

    async def _send_whole(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            response = Json(await self.whole())
        except Exception as error:
            response = api_error(error).response(self._error_body)
        await response(scope, receive, send)

    async def _send_events(self, send: Send) -> None:
        async def emit(data: bytes, more: bool = True) -> None:
            await send({"type": "http.response.body", "body": data, "more_body": more})

        writer = self._writer
        headers = {
            b"content-type": writer.media_type.encode(),
            b"cache-control": b"no-cache",
            b"x-accel-buffering": b"no",
        }
        await send({"type": "http.response.start", "status": 200, "headers": list(headers.items())})
        try:
            async for event in self._events():
                await emit(writer.frame(event))
        except Exception as error:
            await emit(writer.frame(writer.failure(api_error(error))))
        await emit(writer.ending, more=False)


async def _until_disconnect(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass
