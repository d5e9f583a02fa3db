"""Turns a body into a request, at a cost that the limits bound."""

import asyncio
import json
from typing import Any, NamedTuple, TypeVar

from pydantic import ValidationError
from starlette.requests import Request as HttpRequest

from forerun.errors import one_line
from forerun.server import limits
from forerun.server.bodies import Request
from forerun.server.errors import ApiError, invalid_body
from forerun.server.parts import image_bytes
from forerun.server.sizes import check_body
from forerun.structured.allowance import check_cancelled

AnyRequest = TypeVar("AnyRequest", bound=Request)
_SMALL_BODY = 50_000  # bytes, which take less time to parse than a thread takes to wake


class Envelope(NamedTuple):
    """What decides where a request goes."""

    model: str | None
    keep_alive: Any
    is_empty: bool  # it asks for no reply, as Ollama's clients do to load or unload a model


async def envelope_of(request: HttpRequest) -> Envelope:
    if "forerun.envelope" not in request.scope:
        body = await request.body()
        fields = _parsed(body) if len(body) < _SMALL_BODY else await asyncio.to_thread(_parsed, body)
        if not isinstance(fields, dict):
            raise ApiError("the body must be a JSON object")
        name = fields.get("model") or (fields.get("name") if request.scope["path"] == "/api/show" else None)
        if not isinstance(name, str | None):
            raise ApiError("model: Input should be a valid string", param="model")
        is_empty = not any(map(fields.get, ("prompt", "suffix", "images", "messages")))
        request.scope["forerun.envelope"] = Envelope(name, fields.get("keep_alive"), is_empty)
    envelope: Envelope = request.scope["forerun.envelope"]
    return envelope


def _parsed(body: bytes) -> Any:
    check_body(body)
    try:
        return json.loads(body)
    except json.JSONDecodeError as error:
        raise ApiError(f"the body is not valid JSON: {error.msg} at character {error.pos}") from None
    except RecursionError:
        raise ApiError("the body is nested too deeply") from None
    except ValueError as error:
        raise ApiError(f"the body is not valid JSON: {one_line(error)}") from None


def read_request(kind: type[AnyRequest], body: bytes) -> AnyRequest:
    fields = _parsed(body)
    check_cancelled()
    try:
        request = kind.model_validate(fields, context={})  # where its parts keep the unknown fields
    except ValidationError as error:
        raise invalid_body(error.errors(include_url=False, include_input=False)) from None
    except RecursionError:
        raise ApiError("the body is nested too deeply") from None
    if len(body) > limits.MAX_TEXT_BYTES and len(body) - image_bytes(request) > limits.MAX_TEXT_BYTES:
        message = f"the body is over the limit of {limits.MAX_TEXT_BYTES} bytes, not counting its pictures"
        raise ApiError(message, 413, code="request_too_large")
    return request
