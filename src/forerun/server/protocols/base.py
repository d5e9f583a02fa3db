from collections.abc import Callable, Sequence
from typing import NamedTuple

from forerun.server.answer import Writer
from forerun.server.bodies import Request
from forerun.server.errors import ApiError
from forerun.server.reply import Fields


class Route(NamedTuple):
    """`handle` is given the `ServedModel`, and then the body or the path's {name}, if there is either."""

    method: str
    path: str
    handle: Callable[..., Writer | Fields]
    body: type[Request] | None = None
    needs_model: bool = True  # if not, a `Catalog` will do, and no model is loaded for it
    lists: str | None = None  # the field of its answer to which an upstream's models are added


class Protocol(NamedTuple):
    prefixes: tuple[str, ...]  # of the paths whose errors have its shape
    routes: Sequence[Route]
    error_body: Callable[[ApiError], Fields]
    takes_any_content_type: bool = False  # as its own server does, so that its examples for curl work
