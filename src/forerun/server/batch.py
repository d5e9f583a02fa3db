"""Answers a file of requests in OpenAI's batch format, through the routes that the server has."""

import asyncio
import hashlib
import json
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from pydantic import ValidationError

from forerun.draft import MAX_SEQUENCES
from forerun.errors import OptionError, PromptError
from forerun.server import limits
from forerun.server.answer import Answer, Writer
from forerun.server.errors import ApiError, api_error, invalid_body
from forerun.server.protocols import PROTOCOLS, protocol_of
from forerun.server.reply import Fields
from forerun.server.runner import Runner
from forerun.server.served_model import ServedModel
from forerun.utils.files import read_text, write_atomically
from forerun.utils.log import notice_once

_AT_ONCE = MAX_SEQUENCES // 4  # requests. More gain little on a CPU, and an interrupt loses those that are under way
MAX_QUEUE = _AT_ONCE * limits.MAX_CHOICES * limits.MAX_PROMPTS


class Line(NamedTuple):
    number: int
    id: str  # follows from the request and the model, so a result is never taken for another's
    custom_id: Any = None
    url: str = ""
    body: Any = None
    fault: str = ""


class Batch:
    def __init__(self, source: Path, output: Path, model: str) -> None:
        """`model` stands for all the settings that change a reply."""
        if output.exists() and source.exists() and output.samefile(source):
            raise OptionError(f"the results would replace the requests in {source}; name another file")
        self.lines, self._output = list(_read_lines(source, model)), output
        if not self.lines:
            raise PromptError(f"{source} has no requests; give one JSON object on each line")
        self.results = _read_results(output, {line.id for line in self.lines}) if output.is_file() else {}
        self._save()

    @property
    def failures(self) -> list[Fields]:
        return [self.results[line.id]["error"] for line in self.lines if self.results[line.id]["error"]]

    def run(self, served: ServedModel, runner: Runner, report: Callable[[], None]) -> None:
        routes = {route.path: route for protocol in PROTOCOLS for route in protocol.routes(served) if route.body}
        waiting = (line for line in self.lines if line.id not in self.results)

        async def answer(line: Line) -> Fields:
            if line.fault or line.url not in routes:
                raise ApiError(line.fault or f"url must be one of {', '.join(routes)}", code="invalid_line")
            route = routes[line.url]
            assert route.body
            try:
                request = route.body.model_validate(line.body)
            except ValidationError as error:
                raise invalid_body(error.errors()) from None
            if request.model not in (None, served.name):
                notice_once(f"the file names the model {request.model!a:.80}, and {served.name} answers in its place")
            result = await asyncio.to_thread(route.handle, request)
            error_body = protocol_of(line.url).error_body
            return await Answer(runner, result, error_body).whole() if isinstance(result, Writer) else result

        async def work() -> None:
            for line in waiting:
                result = {"id": line.id, "custom_id": line.custom_id, "response": None, "error": None}
                try:
                    result["response"] = {"status_code": 200, "request_id": line.id, "body": await answer(line)}
                except Exception as error:
                    cause = api_error(error)
                    code = cause.code or ("server_error" if cause.status >= 500 else "invalid_request")
                    result["error"] = {"code": code, "message": cause.message, "line": line.number}
                self.results[line.id] = result
                with self._output.open("ab") as file:
                    file.write(_encoded(result))
                report()

        async def work_together() -> None:
            await asyncio.gather(*(work() for _ in range(_AT_ONCE)))

        asyncio.run(work_together())
        if self._output.is_file():  # and not a pipe, which has had them all
            self._save()

    def _save(self) -> None:
        """In the order of the requests."""
        write_atomically(self._output, (_encoded(self.results[one.id]) for one in self.lines if one.id in self.results))


def _encoded(result: Fields) -> bytes:
    return json.dumps(result).encode() + b"\n"


def _read_lines(path: Path, model: str) -> Iterator[Line]:
    seen: dict[str, int] = {}
    for number, text in enumerate(read_text(path).split("\n"), 1):
        if not (text := text.strip().lstrip("\ufeff")):  # joined files leave byte-order marks in the middle
            continue
        line = Line(number, f"batch_req_line_{number}")
        try:
            fields = json.loads(text)
        except (ValueError, RecursionError) as error:
            yield line._replace(fault=f"the line is not valid JSON: {getattr(error, 'msg', 'it is too large')}")
            continue
        custom_id = fields.get("custom_id") if isinstance(fields, dict) else None
        if type(custom_id) not in (str, int):
            yield line._replace(fault="each line must be a JSON object with a custom_id, a url and a body")
        elif (first := seen.setdefault(str(custom_id), number)) != number:
            yield line._replace(custom_id=custom_id, fault=f"line {first} has the same custom_id")
        else:
            digest = hashlib.sha256(json.dumps([model, fields], sort_keys=True).encode()).hexdigest()
            fault = "method must be POST" * (str(fields.get("method", "POST")).upper() != "POST")
            yield Line(number, f"batch_req_{digest[:32]}", custom_id, str(fields.get("url")), fields.get("body"), fault)


def _read_results(path: Path, ids: set[str]) -> dict[str, Fields]:
    """Those that succeeded. What an interrupt left of the last line is dropped."""
    *lines, rest = read_text(path).split("\n")
    results, start = {}, '{"id": "batch_req_'
    for number, text in enumerate([*lines, rest], 1):
        try:
            result = json.loads(text)
            is_known = result["id"] in ids if result["response"] else "line" in result["error"]
        except (ValueError, RecursionError, KeyError, TypeError):
            if not text.strip() or (number > len(lines) and start.startswith(text[: len(start)])):
                continue
            is_known = False
        if not is_known:
            cause = "is no result of these requests with this model"
            raise OptionError(f"{path}, line {number}, {cause}; name another file, or remove that line")
        if result["response"]:
            results[result["id"]] = result
    return results
