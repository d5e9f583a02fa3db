"""Turns a body into a request, at a cost that the limits bound."""

import json
from typing import TypeVar

from pydantic import ValidationError

from forerun.errors import one_line
from forerun.server.bodies import Request
from forerun.server.errors import ApiError, invalid_body
from forerun.server.sizes import check_body
from forerun.structured.allowance import check_cancelled

AnyRequest = TypeVar("AnyRequest", bound=Request)


def read_request(kind: type[AnyRequest], body: bytes) -> AnyRequest:
    check_body(body)
    try:
        fields = json.loads(body)
    except json.JSONDecodeError as error:
        raise ApiError(f"the body is not valid JSON: {error.msg} at character {error.pos}") from None
    except RecursionError:
        raise ApiError("the body is nested too deeply") from None
    except ValueError as error:
        raise ApiError(f"the body is not valid JSON: {one_line(error)}") from None
    check_cancelled()
    try:
        return kind.model_validate(fields, context={})  # where its parts keep the unknown fields
    except ValidationError as error:
        raise invalid_body(error.errors(include_url=False, include_input=False)) from None
    except RecursionError:
        raise ApiError("the body is nested too deeply") from None
