"""Takes the address, and serves until a signal says to stop."""

import ipaddress
import signal
import socket
import threading

import uvicorn
from starlette.types import ASGIApp

from forerun.errors import OptionError, one_line
from forerun.notices import notice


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
    """SIGTERM or Ctrl-C lets the requests under way finish. A second Ctrl-C does not."""
    host, port = listener.getsockname()[:2]
    try:
        listener.listen(socket.SOMAXCONN)
    except OSError as error:
        raise _unusable(host, port, error) from None
    config = uvicorn.Config(app, log_level="warning", lifespan="off", ws="none", server_header=False)
    server = uvicorn.Server(config)
    if threading.current_thread() is threading.main_thread():
        # After draining, uvicorn raises the signal again, which would kill the process before it saved its corpus.
        signal.signal(signal.SIGTERM, server.handle_exit)
    notice(f"serving {name} at http://{f'[{host}]' if ':' in host else host}:{port}")
    server.run([listener])


def _unusable(host: str, port: int, error: Exception) -> OptionError:
    return OptionError(f"cannot listen on {host}, port {port}: {one_line(error)}; choose another --host or --port")
