"""Takes the address, and serves until a signal says to stop."""

import ipaddress
import signal
import socket
from types import FrameType

import uvicorn
from starlette.types import ASGIApp

from forerun.errors import OptionError, one_line
from forerun.utils.log import notice


class _Server(uvicorn.Server):
    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        """uvicorn's own raises the signal again after draining, which would end the process with its corpus unsaved."""
        self.force_exit, self.should_exit = self.should_exit, True


def take_address(host: str, port: int) -> socket.socket:
    """Before the model loads, so that a taken port costs no wait. It refuses connections until `run`."""
    try:
        family, kind, protocol, _, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        listener = socket.socket(family, kind, protocol)
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        listener.bind(address)
    except (OSError, UnicodeError) as error:
        raise _unusable(host, port, error) from None
    return listener


def is_loopback(listener: socket.socket) -> bool:
    return ipaddress.ip_address(listener.getsockname()[0]).is_loopback


def run(app: ASGIApp, listener: socket.socket, name: str) -> None:
    """SIGTERM or Ctrl-C lets the requests under way finish. A second signal does not."""
    host, port = listener.getsockname()[:2]
    try:
        listener.listen(socket.SOMAXCONN)
    except OSError as error:
        raise _unusable(host, port, error) from None
    config = uvicorn.Config(app, log_level="warning", lifespan="off", ws="none", server_header=False)
    server = _Server(config)
    signal.signal(signal.SIGTERM, server.handle_exit)  # from before the notice, which a supervisor may act on
    notice(f"serving {name} at http://{f'[{host}]' if ':' in host else host}:{port}")
    server.run([listener])


def _unusable(host: str, port: int, error: Exception) -> OptionError:
    return OptionError(f"cannot listen on {host}, port {port}: {one_line(error)}; choose another --host or --port")
