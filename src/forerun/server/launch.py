"""Takes the address, and serves until a signal says to stop."""

import asyncio
import gc
import signal
import socket
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from types import FrameType

import uvicorn

from forerun import system
from forerun.errors import OptionError, one_line
from forerun.frontend.session import load_session
from forerun.frontend.settings import ModelSettings, ServerArgs
from forerun.frontend.summary import summary
from forerun.loader.hub.pins import pinned_revisions
from forerun.sampling import SamplingParams
from forerun.server import limits
from forerun.server.app import Service, build_app
from forerun.server.connections import Connection
from forerun.server.errors import ApiError
from forerun.server.model_service import ModelService
from forerun.server.runner import Runner
from forerun.server.served_model import ServedModel
from forerun.utils import progress
from forerun.utils.log import notice

_LAST_EVENTS_SECONDS = 2  # for clients to hear that their replies were stopped


class WebServer(uvicorn.Server):
    def __init__(self, service: Service, args: ServerArgs) -> None:
        app = build_app(service, args)
        super().__init__(
            uvicorn.Config(app, log_level="warning", http=Connection, lifespan="off", ws="none", server_header=False)
        )
        self._service = service

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        """uvicorn's own raises the signal again after draining, which would end the process with its corpus unsaved."""
        self.force_exit, self.should_exit = self.should_exit, True

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        self._service.begin_shutdown()
        if count := len(self.server_state.tasks):
            waiting = (
                f"waiting up to {limits.MAX_SHUTDOWN_SECONDS} seconds for {count} request{'s' if count > 1 else ''}"
            )
            notice(f"stopping: {waiting}; a second signal stops at once")
        deadline = asyncio.ensure_future(self._end_requests())
        try:
            await super().shutdown(sockets)
        finally:
            deadline.cancel()
            await self._service.end_shutdown()

    async def _end_requests(self) -> None:
        """At the deadline, or at a second signal."""
        with suppress(TimeoutError):
            async with asyncio.timeout(limits.MAX_SHUTDOWN_SECONDS):
                while not self.force_exit:  # which a signal's handler sets
                    await asyncio.sleep(0.1)
        if not self.force_exit:
            notice(f"stopping: the time is up, so the unfinished requests ({len(self.server_state.tasks)}) are ended")
            self._service.fail_all(ApiError("the server is stopping; send the request again later", 503))
            await asyncio.sleep(_LAST_EVENTS_SECONDS)
        self.force_exit = True
        for connection in list(self.server_state.connections):
            connection.transport.abort()


def take_address(host: str, port: int) -> socket.socket:
    """Before the model loads, so that a taken port costs no wait. It refuses connections until `run`."""
    try:
        family, kind, protocol, _, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        listener = socket.socket(family, kind, protocol)
        system.prepare_listener(listener)
        listener.bind(address)
    except (OSError, UnicodeError) as error:
        raise _unusable(host, port, error) from None
    return listener


@contextmanager
def serving(
    settings: ModelSettings, args: ServerArgs, is_default: bool, is_routed: bool = False
) -> Iterator[ModelService]:
    """Loads a model into this process."""
    with progress.reported(), progress.doing(f"loading {settings.name}"), pinned_revisions():
        session = load_session(settings.engine_args())
    session.defaults.apply(settings.preset())
    notice(summary(session, settings.name, SamplingParams()))
    served, runner = ServedModel(session, settings.names, is_default), Runner(session, args.max_queue, args.full_stats)
    try:
        yield ModelService(served, runner, is_routed)
    finally:
        runner.stop()
        session.close()


def url_of(listener: socket.socket) -> str:
    host, port = listener.getsockname()[:2]
    return f"http://{f'[{host}]' if ':' in host else host}:{port}"


def run(service: Service, args: ServerArgs, listener: socket.socket, announce: Callable[[], None]) -> None:
    """SIGTERM or Ctrl-C gives the requests under way some time to finish. A second signal does not."""
    host, port = listener.getsockname()[:2]
    try:
        listener.listen(socket.SOMAXCONN)
    except OSError as error:
        raise _unusable(host, port, error) from None
    gc.freeze()  # or a collection would walk all that was loaded, while no request is answered
    server = WebServer(service, args)
    for number in system.stop_signals():  # from before the announcement, which a supervisor may act on
        signal.signal(number, server.handle_exit)
    announce()
    server.run([listener])


def _unusable(host: str, port: int, error: Exception) -> OptionError:
    return OptionError(f"cannot listen on {host}, port {port}: {one_line(error)}; choose another --host or --port")
