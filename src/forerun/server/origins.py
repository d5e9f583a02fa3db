"""The names by which the server may be called, and the web pages that may call it."""

import ipaddress
import re
import socket
from collections.abc import Collection, Iterable

from forerun.errors import OptionError

_HOST = r"(?P<host>\[[0-9a-f:.]+\]|[\w.*-]*)(?P<port>:(?:\d+|\*))?"
_ORIGIN = re.compile(rf"(?P<scheme>[a-z*][a-z0-9+.*-]*)://{_HOST}/?", re.ASCII)
_USUAL_PORTS = {"http": ":80", "https": ":443"}  # which a browser leaves out
# No web site can own these. A container or a virtual machine calls its host by a name such as host.docker.internal.
_LOCAL_NAMES = ("localhost", "localhost.localdomain", "*.localhost", "*.internal")
# Nor can one send these, which are those of desktop applications and of VS Code's extensions.
DESKTOP_ORIGINS = ("app://*", "tauri://*", "vscode-webview://*", "vscode-file://*")


def origin_pattern(origins: Iterable[str]) -> str:
    """A regular expression for the origins as a browser writes them. A * stands for any part of one."""
    patterns = []
    for given in origins:
        if found := _ORIGIN.fullmatch(given.lower()):
            port = "" if found["port"] in (None, _USUAL_PORTS.get(found["scheme"])) else found["port"]
            origin = f"{found['scheme']}://{found['host']}"
            patterns.append(_with_wildcards(origin) + (r"(:\d+)?" if port == ":*" else port))
        elif given in ("*", "null"):
            patterns.append(given.replace("*", ".*"))
        else:
            form = "a scheme and a host with no path, such as http://localhost:3000 or chrome-extension://*"
            raise OptionError(f"--allow-origin takes {form}, not {given!r}")
    return f"(?i){'|'.join(patterns)}"


class Hosts:
    """A web page can point its own name at this machine (DNS rebinding), but the browser still sends that name."""

    def __init__(self, allowed: Collection[str] = ()) -> None:
        for given in allowed:
            if not _name_in(given):
                raise OptionError(f"--allow-host takes a host's name, such as llm.example.com, not {given!r}")
        names = [*_LOCAL_NAMES, socket.gethostname().lower(), *map(_name_in, allowed)]
        self._pattern = re.compile("|".join(map(_with_wildcards, names)))

    def allows(self, header: str) -> bool:
        name = _name_in(header)
        return bool(name and (self._pattern.fullmatch(name) or _address(name.strip("[]"))))


def is_loopback(address: str) -> bool:
    parsed = _address(address)
    return bool(parsed and (getattr(parsed, "ipv4_mapped", None) or parsed).is_loopback)


def _address(text: str) -> ipaddress.IPv4Address | ipaddress.IPv6Address | None:
    try:
        return ipaddress.ip_address(text)
    except ValueError:
        return None


def _name_in(host: str) -> str:
    """Without its port. Empty if it is malformed."""
    found = re.fullmatch(_HOST, host.lower(), re.ASCII)
    return found["host"].removesuffix(".") if found else ""


def _with_wildcards(text: str) -> str:
    return "[^/]{0,255}".join(map(re.escape, re.split(r"\*+", text)))
