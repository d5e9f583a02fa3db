"""Answers a file of requests in OpenAI's batch format, through the routes that the server has."""

import asyncio
from collections.abc import Callable

from pydantic import ValidationError

from forerun.draft import MAX_SEQUENCES
from forerun.server import limits
from forerun.server.answer import Answer, Writer
from forerun.server.batch_files import Line, Results
from forerun.server.errors import ApiError, api_error, invalid_body
from forerun.server.protocols import ROUTES, protocol_of
from forerun.server.reply import Fields
from forerun.server.runner import Runner
from forerun.server.served_model import ServedModel
from forerun.utils.log import notice_once

_AT_ONCE = MAX_SEQUENCES // 4  # requests. More gain little on a CPU, and an interrupt loses those that are under way
MAX_QUEUE = _AT_ONCE * limits.MAX_CHOICES * limits.MAX_PROMPTS


def answer_all(
    lines: list[Line], output: Results, served: ServedModel, runner: Runner, report: Callable[[], None]
) -> None:
    """Those that have no result yet."""
    runner.idle.stop()  # no line goes on from another's reply
    routes = {route.path: route for route in ROUTES if route.body}
    waiting = (line for line in lines if line.id not in output.results)

    async def answer(line: Line) -> Fields:
        path = "/" + line.url.partition("?")[0].strip("/ ")
        route = routes.get(path) or routes.get(f"/v1{path}")  # Azure leaves that out, and has ?api-version=
        if line.fault or not route:
            raise ApiError(line.fault or f"url must be one of {', '.join(routes)}", code="invalid_line")
        assert route.body
        try:
            request = route.body.model_validate(line.body)
        except ValidationError as error:
            raise invalid_body(error.errors()) from None
        if request.model not in (None, served.name):
            notice_once(f"the file names the model {request.model!a:.80}, and {served.name} answers in its place")
        result = await asyncio.to_thread(route.handle, served, request)
        error_body = protocol_of(route.path).error_body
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
            output.add(result)
            report()

    async def work_together() -> None:
        await asyncio.gather(*(work() for _ in range(_AT_ONCE)))

    asyncio.run(work_together())
    output.finish()
