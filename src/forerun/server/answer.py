"""Runs a request and sends its answer, whole or as events. Both are made from the same pieces."""

import asyncio
import time
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Callable, Iterable

from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from forerun.frontend.request import RequestState
from forerun.server.errors import ApiError, Json, api_error, encode
from forerun.server.reply import Fields
from forerun.server.request_log import entry_of
from forerun.server.runner import Job, Runner, Update

_HEARTBEAT_SECONDS = 15  # a client gives up on a silent stream, and a long prompt takes minutes
# Node's fetch waits 300 seconds for a status. A whole answer keeps its status open for this many heartbeats.
_BEATS_BEFORE_STATUS = 16


class Writer(ABC):
    """Puts the replies to a request that has passed every check into one route's shape."""

    media_type = "text/event-stream; charset=utf-8"
    ending = b""  # of a stream
    waited = 0.0  # seconds, in the router, for the model to be loaded
    is_slow = False  # whether an update may take so long to write that it needs a thread

    def __init__(self, choices: list[RequestState], streams: bool) -> None:
        self.choices, self.streams = choices, streams
        self.stats: list[Fields] = [{} for _ in choices]  # of each choice's last update

    def cached_tokens(self, number: int = 0) -> int:
        return int(self.stats[number].get("cached_tokens", 0))

    def opening(self) -> Iterable[Fields]:
        return ()

    @abstractmethod
    def write(self, update: Update) -> Iterable[Fields]: ...

    def take(self, update: Update | None) -> list[Fields]:
        """Its events. None is for the end."""
        if update is None:
            return list(self.closing())
        self.stats[update.number] = update.stats
        return list(self.write(update))

    def heartbeat(self) -> bytes:
        """What keeps a silent stream open. This is a comment, which readers of server-sent events ignore."""
        return b": keep-alive\n\n"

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
        entry_of(scope).seqs = [choice.seq for choice in self._writer.choices]
        sending = self._send_events(scope, send) if self._writer.streams else self._send_whole(scope, receive, send)
        tasks = [asyncio.ensure_future(sending), asyncio.ensure_future(until_disconnect(receive))]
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

    async def _events(self) -> AsyncIterator[Fields | None]:
        """None stands for a while without one. Updates alone do not end that: a call may be held until it is whole."""
        writer = self._writer
        for event in writer.opening():
            yield event
        last = time.monotonic()
        while True:
            if (left := last + _HEARTBEAT_SECONDS - time.monotonic()) <= 0:
                yield None
                last, left = time.monotonic(), _HEARTBEAT_SECONDS
            try:
                async with asyncio.timeout(left):
                    update = await self._job.updates.get()
            except TimeoutError:
                continue
            if isinstance(update, Exception):
                raise update
            events = await asyncio.to_thread(writer.take, update) if writer.is_slow else writer.take(update)
            for event in events:
                yield event
            if update is None:
                return
            if events and writer.streams:
                last = time.monotonic()

    async def _send_whole(self, scope: Scope, receive: Receive, send: Send) -> None:
        """After a long wait it starts with white space, which JSON allows."""
        beats = 0
        try:
            async for event in self._events():
                beats += event is None
                if event is None and beats >= _BEATS_BEFORE_STATUS:
                    if beats == _BEATS_BEFORE_STATUS:
                        await _start(send, Json.media_type)
                    await emit(send, b" ")
            response = Json(self._writer.whole())
        except Exception as error:
            response = api_error(error).response(self._error_body)
        if beats < _BEATS_BEFORE_STATUS:
            await response(scope, receive, send)
        else:  # an error's body is left unfinished, so that no client takes it for a success
            entry_of(scope).has_failed = response.status_code != 200
            await emit(send, bytes(response.body), more=response.status_code != 200)

    async def _send_events(self, scope: Scope, send: Send) -> None:
        writer = self._writer
        await _start(send, writer.media_type)
        try:
            async for event in self._events():
                await emit(send, writer.heartbeat() if event is None else writer.frame(event))
        except Exception as error:
            entry_of(scope).has_failed = True
            await emit(send, writer.frame(writer.failure(api_error(error))))
        await emit(send, writer.ending, more=False)


async def _start(send: Send, media_type: str) -> None:
    headers = {b"content-type": media_type.encode(), b"cache-control": b"no-cache", b"x-accel-buffering": b"no"}
    await send({"type": "http.response.start", "status": 200, "headers": list(headers.items())})


async def emit(send: Send, data: bytes, more: bool = True) -> None:
    await send({"type": "http.response.body", "body": data, "more_body": more})


async def until_disconnect(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass
