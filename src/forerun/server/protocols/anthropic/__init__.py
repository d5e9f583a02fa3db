"""Anthropic's Messages."""

from forerun.server.chat import chat_prompt, prepare_chat
from forerun.server.protocols.anthropic.requests import CountRequest, MessagesRequest
from forerun.server.protocols.anthropic.writer import MessageWriter, error_body
from forerun.server.protocols.base import Protocol, Route
from forerun.server.reply import Fields
from forerun.server.served_model import ServedModel


def _create(served: ServedModel, request: MessagesRequest) -> MessageWriter:
    return MessageWriter(prepare_chat(served, request.job())[0], served.name_for(request.model), request.stream)


def _count(served: ServedModel, request: CountRequest) -> Fields:
    return {"input_tokens": len(chat_prompt(served, request.job()).tokens)}


_ROUTES = [
    Route("POST", "/v1/messages", _create, MessagesRequest),
    Route("POST", "/v1/messages/count_tokens", _count, CountRequest),
]
PROTOCOL = Protocol(("/v1/messages",), _ROUTES, error_body)
