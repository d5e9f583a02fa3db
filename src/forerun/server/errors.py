"""Every failure as a status and a message. Each protocol gives that its own shape."""

import json
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from starlette.exceptions import HTTPException
from starlette.responses import JSONResponse

from forerun.errors import ForerunError, ImageError, OptionError, PromptError, PromptLengthError, ToolError
from forerun.utils.log import warn

_LONGEST_MESSAGE = 500  # it may quote a huge value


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
        self.message, self.status, self.param, self.code, self._headers = message, status, param, code, headers

    def response(self, shape: Callable[["ApiError"], Any]) -> Json:
        return Json(shape(self), self.status, self._headers)


class PromptTooLongError(ApiError, PromptLengthError):
    """Agents read the sizes, and shorten the conversation by that much."""

    def __init__(self, tokens: int, limit: int, remedy: str, is_estimate: bool = False) -> None:
        """The `limit` is on a prompt and its reply together."""
        size = f"{'about ' if is_estimate else ''}{tokens} tokens"
        message = f"the prompt has {size}, and this model's maximum context length is {limit} tokens with the reply"
        super().__init__(f"{message}; {remedy}", code="context_length_exceeded")
        self.tokens, self.limit, self.remedy = tokens, limit, remedy


def api_error(error: Exception) -> ApiError:
    if isinstance(error, ApiError):
        return error
    if isinstance(error, HTTPException):
        return ApiError(error.detail, error.status_code, headers=error.headers)
    if isinstance(error, ToolError):
        return ApiError(str(error), param=error.param)
    if isinstance(error, ImageError):  # at these words, Claude Code takes the picture out of its history
        return ApiError(f"Could not process image: {error}", code="invalid_image")
    if isinstance(error, OptionError | PromptError):
        return ApiError(str(error), code="context_length_exceeded" if isinstance(error, PromptLengthError) else None)
    warn("a request failed", error)
    return ApiError(str(error) if isinstance(error, ForerunError) else "the request failed; see the server's log", 500)


def invalid_body(faults: Sequence[Any]) -> ApiError:
    """From pydantic's errors."""
    # A union reports on each of its forms. The one that got furthest is the one that was meant.
    fault = max(faults, key=lambda fault: (len(fault["loc"]), not fault["type"].endswith("_type")))
    steps = [str(step) for step in (*fault["loc"], fault.get("ctx", {}).get("field", "")) if not _names_a_form(step)]
    if not steps:
        return ApiError("the body must be a JSON object")
    param = ".".join(steps)[:_LONGEST_MESSAGE]
    return ApiError(f"{param}: {fault['msg']}", param=param)


def _names_a_form(step: object) -> bool:
    return isinstance(step, str) and (
        "[" in step or step in ("", "str", "int", "bool", "constrained-str", "ToolChoice")
    )
