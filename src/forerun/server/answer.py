"""Runs a request and sends its answer, whole or as events. Both are made from the same pieces."""

import asyncio
import dataclasses
import secrets
import time
from collections.abc import AsyncIterator
from typing import Any, Protocol

from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from forerun.frontend.request import RequestState
from forerun.sequence import Stats, stats_as_json
from forerun.server.errors import Json, api_error, encode
from forerun.server.protocol import StreamOptions
from forerun.server.runner import Job, Runner, Update

Fields = dict[str, Any]

_EVENT_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),
]


class ChoiceWriter(Protocol):
    """Puts one choice into a route's shape."""

    choice: RequestState

    def opening(self) -> list[Fields]:
        """A stream's first entries of `choices`."""

    def write(self, update: Update) -> tuple[list[Fields], Fields]:
        """The next entries of `choices`, and further fields for the event of the last."""

    def whole(self) -> Fields:
        """The entry of `choices`, after the last update."""

    def counts(self) -> tuple[int, int]:
        """The tokens of the reply, and of the reasoning within it."""


@dataclasses.dataclass
class PreparedRequest:
    """A request that has passed every check."""

    writers: list[ChoiceWriter]
    choices_per_prompt: int
    id_prefix: str
    whole_object: str
    event_object: str


class Answer(Response):
    def __init__(self, runner: Runner, plan: PreparedRequest, model: str, streaming: StreamOptions | None) -> None:
        super().__init__()
        self._plan, self._streaming = plan, streaming
        self._head = {"id": f"{plan.id_prefix}-{secrets.token_hex(16)}", "created": int(time.time()), "model": model}
        self._job = Job([writer.choice for writer in plan.writers])
        runner.submit(self._job)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        sending = self._send_events(send) if self._streaming else self._send_whole(scope, receive, send)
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

    async def _updates(self) -> AsyncIterator[Update]:
        while (update := await self._job.updates.get()) is not None:
            if isinstance(update, Exception):
                raise update
            yield update

    async def _send_whole(self, scope: Scope, receive: Receive, send: Send) -> None:
        writers = self._plan.writers
        try:
            async for update in self._updates():
                writers[update.number].write(update)
            choices = [{"index": number, **writer.whole()} for number, writer in enumerate(writers)]
            stats = [_stats(number, writer.choice.seq.stats) for number, writer in enumerate(writers)]
            body = {"object": self._plan.whole_object, "choices": choices, "usage": self._usage(), "stats": stats}
            response = Json(self._head | body)
        except Exception as error:
            response = api_error(error).response()
        await response(scope, receive, send)

    async def _send_events(self, send: Send) -> None:
        async def emit(data: bytes, more: bool = True) -> None:
            await send({"type": "http.response.body", "body": b"data: " + data + b"\n\n", "more_body": more})

        await send({"type": "http.response.start", "status": 200, "headers": _EVENT_HEADERS})
        try:
            async for event in self._events():
                await emit(encode(event))
        except Exception as error:
            await emit(encode(api_error(error).body))
        await emit(b"[DONE]", more=False)

    async def _events(self) -> AsyncIterator[Fields]:
        with_usage = self._streaming and self._streaming.include_usage
        head = self._head | {"object": self._plan.event_object} | ({"usage": None} if with_usage else {})
        for number, writer in enumerate(self._plan.writers):
            for entry in writer.opening():
                yield head | {"choices": [{"index": number, **entry}]}
        async for update in self._updates():
            entries, more = self._plan.writers[update.number].write(update)
            if update.chunk.completion or more:
                more = more | {"stats": [_stats(update.number, update.stats)]}
            for entry in entries:
                yield head | {"choices": [{"index": update.number, **entry}]} | (more if entry is entries[-1] else {})
        if with_usage:
            yield head | {"choices": [], "usage": self._usage()}

    def _usage(self) -> Fields:
        """A prompt counts once however many choices it has, and drafts never do."""
        seqs = [writer.choice.seq for writer in self._plan.writers]
        firsts = seqs[:: self._plan.choices_per_prompt]
        prompt = sum(seq.prompt_length for seq in firsts)
        reply, reasoning = map(sum, zip(*(writer.counts() for writer in self._plan.writers), strict=True))
        accepted = sum(seq.stats.accepted_by_source.get("prediction", 0) for seq in seqs)
        checked = sum(seq.stats.drafted_by_source.get("prediction", 0) for seq in seqs)
        return {
            "prompt_tokens": prompt,
            "completion_tokens": reply,
            "total_tokens": prompt + reply,
            "prompt_tokens_details": {"cached_tokens": sum(seq.stats.cached_tokens for seq in firsts)},
            "completion_tokens_details": {
                "reasoning_tokens": reasoning,
                "accepted_prediction_tokens": accepted,
                "rejected_prediction_tokens": checked - accepted,
            },
        }


def _stats(number: int, stats: Stats) -> Fields:
    return {"index": number, **stats_as_json(stats)}


async def _until_disconnect(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass
