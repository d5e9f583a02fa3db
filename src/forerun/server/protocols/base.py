from collections.abc import Callable
from typing import NamedTuple

from forerun.server.answer import Writer
from forerun.server.bodies import Request
from forerun.server.errors import ApiError
from forerun.server.reply import Fields
from forerun.server.served_model import ServedModel


class Route(NamedTuple):
    method: str
    path: str
    handle: Callable[..., Writer | Fields]  # given the body, or the path's {name}, if there is either
    body: type[Request] | None = None


class Protocol(NamedTuple):
    prefixes: tuple[str, ...]  # of the paths whose errors have its shape
    routes: Callable[[ServedModel], list[Route]]
    error_body: Callable[[ApiError], Fields]
    takes_any_content_type: bool = False  # as its own server does, so that its examples for curl work
