"""Closes a connection that sends no request, or takes no more of its answer. uvicorn keeps either for ever."""

import asyncio
from typing import Any

from uvicorn.protocols.http.h11_impl import H11Protocol

from forerun.server import limits
from forerun.utils.log import notice


class Connection(H11Protocol):
    _header_timer: asyncio.TimerHandle | None = None
    _reader_timer: asyncio.TimerHandle | None = None

    def connection_made(self, transport: Any) -> None:
        super().connection_made(transport)
        transport.set_write_buffer_limits(0)  # so that any unsent byte pauses it, even an answer's last
        self._await_header()

    def on_response_complete(self) -> None:
        self._await_header()
        super().on_response_complete()

    def pause_writing(self) -> None:
        super().pause_writing()
        self._await_reader()

    def resume_writing(self) -> None:
        _cancel(self._reader_timer)
        super().resume_writing()

    def connection_lost(self, exc: Exception | None) -> None:
        _cancel(self._header_timer)
        _cancel(self._reader_timer)
        super().connection_lost(exc)

    def _await_header(self) -> None:
        def expire() -> None:
            if self.cycle is None or self.cycle.response_complete:
                self.transport.close()

        _cancel(self._header_timer)
        if not self.transport.is_closing():
            self._header_timer = self.loop.call_later(limits.MAX_SILENT_SECONDS, expire)

    def _await_reader(self) -> None:
        def expire(unsent: int) -> None:
            if self.transport.get_write_buffer_size() < unsent:
                return self._await_reader()
            notice(f"a client took none of its answer for {limits.MAX_SILENT_SECONDS} seconds, so it is dropped")
            return self.transport.abort()

        unsent = self.transport.get_write_buffer_size()
        self._reader_timer = self.loop.call_later(limits.MAX_SILENT_SECONDS, expire, unsent)


def _cancel(timer: asyncio.TimerHandle | None) -> None:
    if timer:
        timer.cancel()
