"""A line in the log for each request. It never has any text that a client sent."""

import logging
import time
from collections.abc import Sequence as Several
from dataclasses import dataclass
from datetime import datetime

from starlette.types import ASGIApp, Message, Receive, Scope, Send

from forerun.sequence import Sequence
from forerun.server.page import FILES

_logger = logging.getLogger("forerun.requests")
WAITED = "x-forerun-waited"  # the header in which the router says how many seconds a request has waited there
_POLLED = {"/health", "/metrics", *FILES}
_METHODS = ("GET", "HEAD", "POST", "PUT", "PATCH", "DELETE", "OPTIONS")


@dataclass
class Entry:
    """What those who answer a request add to its line."""

    model: str = ""
    seqs: Several[Sequence] = ()
    waited: float = 0.0
    has_failed: bool = False  # after its status was sent
    is_logged: bool = False  # by the model's own process


def entry_of(scope: Scope) -> Entry:
    entry: Entry = scope.setdefault("forerun.entry", Entry())
    return entry


class RequestLog:
    def __init__(self, app: ASGIApp, paths: Several[str]) -> None:
        self._app, self._paths = app, paths

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        began, entry = time.monotonic(), entry_of(scope)
        status, is_whole = 0, False

        async def watch(message: Message) -> None:
            nonlocal status, is_whole
            status = message.get("status", status)
            is_whole = message["type"] == "http.response.body" and not message.get("more_body")
            await send(message)

        try:
            await self._app(scope, receive, watch)
        except Exception:
            status, is_whole = status or 500, True
            raise
        finally:
            if not (entry.is_logged or (status in (200, 304) and scope["path"] in _POLLED)):
                outcome = " but failed" if entry.has_failed else "" if is_whole else " but the client left"
                seconds = entry.waited + time.monotonic() - began
                _logger.info(self._line(scope, entry, f"{status}{outcome}" if status else "499", seconds))

    def _line(self, scope: Scope, entry: Entry, status: str, seconds: float) -> str:
        path = str(getattr(scope.get("route"), "path", scope["path"])).replace(":path", "")
        route = f"{scope['method'] if scope['method'] in _METHODS else '?'} {path if path in self._paths else '?'}"
        parts = [f"{datetime.now():%Y-%m-%d %H:%M:%S} {route} {status}", f"{seconds:.2f} s", entry.model]
        if seqs := entry.seqs:
            prompt, cached = sum(seq.prompt_length for seq in seqs), sum(seq.stats.cached_tokens for seq in seqs)
            parts += [f"{prompt} tokens in ({cached} cached)", f"{sum(seq.generated for seq in seqs)} out"]
            if speed := sum(seq.stats.tokens_per_second for seq in seqs) / len(seqs):
                parts.append(f"{speed:.1f} tokens/s")
            if dropped := seqs[0].stats.dropped_messages:
                parts.append(f"{dropped} old messages dropped")
        return ", ".join(filter(None, parts))
