"""Anthropic's Messages."""

from forerun.server.chat import chat_prompt, prepare_chat
from forerun.server.protocols.anthropic.requests import CountRequest, MessagesRequest
from forerun.server.protocols.anthropic.writer import MessageWriter, error_body
from forerun.server.protocols.base import Protocol, Route
from forerun.server.reply import Fields
from forerun.server.served_model import ServedModel


def _routes(served: ServedModel) -> list[Route]:
    def create(request: MessagesRequest) -> MessageWriter:
        return MessageWriter(prepare_chat(served, request.job())[0], served.name_for(request.model), request.stream)

    def count(request: CountRequest) -> Fields:
        return {"input_tokens": len(chat_prompt(served, request.job()).tokens)}

    return [
        Route("POST", "/v1/messages", create, MessagesRequest),
        Route("POST", "/v1/messages/count_tokens", count, CountRequest),
    ]


PROTOCOL = Protocol(("/v1/messages",), _routes, error_body)
