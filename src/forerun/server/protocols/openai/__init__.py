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
    card = {"id": served.name, "object": "model", "created": int(served.started.timestamp()), "owned_by": "forerun"}
    card["max_model_len"] = served.session.max_length
    # Anthropic's clients ask the same route.
    card |= {"type": "model", "display_name": served.name, "created_at": served.started.isoformat()}
    store = ResponseStore()

    def model(name: str) -> Fields:
        served.check_name(name)
        return card

    return [
        Route("POST", "/v1/chat/completions", partial(prepare_chat_completion, served), ChatRequest),
        Route("POST", "/v1/completions", partial(prepare_completion, served), CompletionRequest),
        Route("POST", "/v1/responses", partial(prepare_response, served, store), ResponseRequest),
        Route("GET", "/v1/responses/{name}", lambda name: store.get(name).response),
        Route("DELETE", "/v1/responses/{name}", store.delete),
        Route("GET", "/v1/models", lambda: {"object": "list", "data": [card], "has_more": False}),
        Route("GET", "/v1/models/{name:path}", model),
    ]


PROTOCOL = Protocol(("",), _routes, error_body)
