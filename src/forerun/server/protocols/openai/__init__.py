"""OpenAI's Chat Completions, Completions and Responses."""

from functools import partial

from forerun.server.protocols.base import Protocol, Route
from forerun.server.protocols.openai.chat import prepare_chat_completion
from forerun.server.protocols.openai.completions import prepare_completion
from forerun.server.protocols.openai.envelope import error_body
from forerun.server.protocols.openai.requests import ChatRequest, CompletionRequest
from forerun.server.protocols.openai.responses import prepare_response
from forerun.server.protocols.openai.responses_request import ResponseRequest
from forerun.server.protocols.openai.store import ResponseStore
from forerun.server.reply import Fields
from forerun.server.served_model import ServedModel


def _routes(served: ServedModel) -> list[Route]:
    store = ResponseStore()

    def card(name: str) -> Fields:
        served.check_name(name)
        name, started = served.name_for(name), served.started
        own = {"id": name, "object": "model", "created": int(started.timestamp()), "owned_by": "forerun"}
        # Anthropic's clients ask the same route.
        anthropics = {"type": "model", "display_name": name, "created_at": started.isoformat()}
        return own | {"max_model_len": served.session.max_length} | anthropics

    return [
        Route("POST", "/v1/chat/completions", partial(prepare_chat_completion, served), ChatRequest),
        Route("POST", "/v1/completions", partial(prepare_completion, served), CompletionRequest),
        Route("POST", "/v1/responses", partial(prepare_response, served, store), ResponseRequest),
        Route("GET", "/v1/responses/{name}", lambda name: store.get(name).response),
        Route("DELETE", "/v1/responses/{name}", store.delete),
        Route("GET", "/v1/models", lambda: {"object": "list", "data": [*map(card, served.names)], "has_more": False}),
        Route("GET", "/v1/models/{name:path}", card),
    ]


PROTOCOL = Protocol(("",), _routes, error_body)
