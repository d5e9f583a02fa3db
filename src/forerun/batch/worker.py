"""Answers a job's lines with one model: requests through the server's routes, and rows as the library does."""

from collections.abc import Iterable, Iterator
from typing import Any, Protocol

from pydantic import ValidationError

from forerun.batch.input_file import parsed
from forerun.batch.lines import Line, Result
from forerun.batch.pipeline import Pipeline, Started
from forerun.batch.prompts import RowSettings
from forerun.errors import PromptError
from forerun.frontend.identity import model_identity
from forerun.frontend.request import RequestState
from forerun.frontend.session import Session
from forerun.outputs import Completion
from forerun.server.answer import Writer
from forerun.server.blobs import BlobCache
from forerun.server.errors import ApiError, api_error, invalid_body
from forerun.server.protocols import ROUTES
from forerun.server.runner import Update
from forerun.server.served_model import ServedModel
from forerun.server.stats import reported
from forerun.text import encode_prompt
from forerun.utils.log import notice_once

_ROUTES = {route.path: route for route in ROUTES if route.body}


class Answerer(Protocol):
    """One process, or a cluster."""

    def identity(self) -> dict[str, str]: ...

    def answer(self, lines: Iterable[Line]) -> Iterator[tuple[int, Result]]:
        """Each result with the position of its line, in any order."""


class Worker:
    def __init__(self, session: Session, name: str, rows: RowSettings | None) -> None:
        """With `rows`, the lines are a table's."""
        self._session, self._rows = session, rows
        if rows:
            check_rows(session, rows)
        else:
            self._served = ServedModel(session, name)
            self._served.responses = BlobCache(0)  # no line goes on from another's reply
        self._pipeline = Pipeline(session)

    def identity(self) -> dict[str, str]:
        return model_identity(self._session)

    def answer(self, lines: Iterable[Line]) -> Iterator[tuple[int, Result]]:
        for line, body in self._pipeline.run(lines, self._start):
            if isinstance(body, Exception):
                cause = api_error(body)
                code = cause.code or ("server_error" if cause.status >= 500 else "invalid_request")
                yield line.position, line.failed(code, cause.message)
            else:
                yield line.position, line.succeeded(body)

    def _start(self, line: Line) -> Started[Any]:
        if line.fault:
            raise ApiError(line.fault, code="invalid_line")
        if self._rows:
            return Started(row_choices(self._session, self._rows, line.body), self._row_answer)
        path = "/" + line.url.partition("?")[0].strip("/ ")
        route = _ROUTES.get(path) or _ROUTES.get(f"/v1{path}")  # Azure leaves that out, and has ?api-version=
        if not (route and route.body):
            raise ApiError(f"url must be one of {', '.join(_ROUTES)}", code="invalid_line")
        try:
            request = route.body.model_validate(line.body)
        except ValidationError as error:
            raise invalid_body(error.errors()) from None
        if request.model not in (None, self._served.name):
            notice_once(f"the file names the model {request.model!a:.80}, and {self._served.name} answers in its place")
        reply = route.handle(self._served, request)
        if isinstance(reply, Writer):
            return Started(reply.choices, lambda completions: _whole(reply, completions))
        return Started([], lambda _: reply)

    def _row_answer(self, completions: list[Completion]) -> dict[str, Any]:
        assert self._rows
        [done] = completions
        if self._rows.params.json_schema is not None and (done.finish_reason == "length" or parsed(done.content)[1]):
            raise PromptError(f"the JSON was cut off after {len(done.token_ids)} tokens: {done.content}")
        return {"answer": done.content, "reasoning": done.reasoning, "finish_reason": done.finish_reason}


def check_rows(session: Session, settings: RowSettings) -> None:
    """Or a mistake in the flags would be every row's error."""
    row_choices(session, settings, "?")


def row_choices(session: Session, settings: RowSettings, prompt: Any, opens_paths: bool = False) -> list[RequestState]:
    """For text, or for a conversation, whose own system message stands."""
    if settings.raw:
        return session.requests([encode_prompt(session.checkpoint, prompt)], settings.params)
    messages = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
    if settings.system is not None and messages[0]["role"] != "system":
        messages = [{"role": "system", "content": settings.system}, *messages]
    others = {"gets_text": True, "opens_paths": opens_paths, "reasoning_effort": settings.reasoning_effort}
    return session.chat_requests([messages], settings.params, **others)


def _whole(writer: Writer, completions: list[Completion]) -> Any:
    """As if each choice had come in one pass."""
    list(writer.opening())
    for number, (choice, done) in enumerate(zip(writer.choices, completions, strict=True)):
        stats = reported(choice.seq, choice.seq.stats.cached_tokens, is_full=True)
        writer.take(Update(number, choice.chunk(0, 0, done), stats, None))
    writer.take(None)
    return writer.whole()
