"""Every failure in OpenAI's error shape."""

import json
from collections.abc import Mapping
from typing import Any

from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException
from starlette.responses import JSONResponse

from forerun.errors import ForerunError, OptionError, PromptError, PromptLengthError
from forerun.utils.log import warn

_LONGEST_MESSAGE = 500  # it may quote a huge value
_TYPES = {401: "authentication_error", 429: "rate_limit_error", 500: "server_error", 503: "server_error"}


class Json(JSONResponse):
    def render(self, content: Any) -> bytes:
        return encode(content)


def encode(content: Any) -> bytes:
    """As ASCII, so that no line separator in the text can split an event, and a lone surrogate can be quoted."""
    return json.dumps(content, allow_nan=False, separators=(",", ":")).encode()


class ApiError(Exception):
    def __init__(
        self,
        message: str,
        status: int = 400,
        *,
        param: str | None = None,
        code: str | None = None,
        headers: Mapping[str, str] | None = None,
    ) -> None:
        super().__init__(message)
        if len(message) > _LONGEST_MESSAGE:
            message = f"{message[:_LONGEST_MESSAGE]}..."
        self.status, self._headers = status, headers
        kind = _TYPES.get(status, "invalid_request_error")
        self.body = {"error": {"message": message, "type": kind, "param": param, "code": code}}

    def response(self) -> Json:
        return Json(self.body, self.status, self._headers)


def api_error(error: Exception) -> ApiError:
    if isinstance(error, ApiError):
        return error
    if isinstance(error, RequestValidationError):
        return _invalid(error)
    if isinstance(error, HTTPException):
        return ApiError(error.detail, error.status_code, headers=error.headers)
    if isinstance(error, OptionError | PromptError):
        return ApiError(str(error), code="context_length_exceeded" if isinstance(error, PromptLengthError) else None)
    warn("a request failed", error)
    return ApiError(str(error) if isinstance(error, ForerunError) else "the request failed; see the server's log", 500)


def _invalid(error: RequestValidationError) -> ApiError:
    # A union reports on each of its forms. The one that got furthest is the one that was meant.
    fault = max(error.errors(), key=lambda fault: (len(fault["loc"]), not fault["type"].endswith("_type")))
    if fault["type"] == "json_invalid":
        return ApiError(f"the body is not valid JSON: {fault['ctx']['error']} at character {fault['loc'][-1]}")
    steps = [str(step) for step in fault["loc"][1:] if not _names_a_form(step)]
    if not steps:
        return ApiError("the body must be a JSON object, sent with Content-Type: application/json")
    param = ".".join(steps)[:_LONGEST_MESSAGE]
    reason = "this server has no such option" if fault["type"] == "extra_forbidden" else fault["msg"]
    return ApiError(f"{param}: {reason}", param=param)


def _names_a_form(step: object) -> bool:
    return isinstance(step, str) and ("[" in step or step in ("str", "int", "constrained-str", "NamedTool"))
