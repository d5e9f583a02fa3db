"""Each protocol turns its requests into the server's own jobs, and the events of a reply into its own shape."""

from forerun.server.protocols import anthropic, infill, ollama, openai, tokens
from forerun.server.protocols.base import Protocol

PROTOCOLS = [anthropic.PROTOCOL, ollama.PROTOCOL, infill.PROTOCOL, tokens.PROTOCOL, openai.PROTOCOL]
ROUTES = [route for protocol in PROTOCOLS for route in protocol.routes]


def protocol_of(path: str) -> Protocol:
    return next(protocol for protocol in PROTOCOLS if path.startswith(protocol.prefixes))
