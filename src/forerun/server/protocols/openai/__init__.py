"""OpenAI's Chat Completions, Completions and Responses."""

from datetime import UTC, datetime

from forerun.server.catalog import Catalog, ModelCard
from forerun.server.protocols.base import Protocol, Route
from forerun.server.protocols.openai.chat import prepare_chat_completion
from forerun.server.protocols.openai.completions import prepare_completion
from forerun.server.protocols.openai.envelope import error_body
from forerun.server.protocols.openai.requests import ChatRequest, CompletionRequest
from forerun.server.protocols.openai.responses import prepare_response
from forerun.server.protocols.openai.responses_request import ResponseRequest
from forerun.server.protocols.openai.store import ResponseStore
from forerun.server.reply import Fields


def _model(name: str, card: ModelCard) -> Fields:
    own = {"id": name, "object": "model", "created": int(card.modified), "owned_by": "forerun"}
    # Anthropic's clients ask the same route.
    created = datetime.fromtimestamp(card.modified, UTC).isoformat()
    return own | {"max_model_len": card.max_length, "type": "model", "display_name": name, "created_at": created}


def _models(catalog: Catalog) -> Fields:
    return {"object": "list", "data": [_model(*one) for one in catalog.cards().items()], "has_more": False}


def _stored(catalog: Catalog, name: str) -> Fields:
    return ResponseStore(catalog.responses).response(name)


def _delete(catalog: Catalog, name: str) -> Fields:
    return ResponseStore(catalog.responses).delete(name)


_ROUTES = [
    Route("POST", "/v1/chat/completions", prepare_chat_completion, ChatRequest),
    Route("POST", "/v1/completions", prepare_completion, CompletionRequest),
    Route("POST", "/v1/responses", prepare_response, ResponseRequest),
    Route("GET", "/v1/responses/{name}", _stored, needs_model=False),
    Route("DELETE", "/v1/responses/{name}", _delete, needs_model=False),
    Route("GET", "/v1/models", _models, needs_model=False, lists="data"),
    Route("GET", "/v1/models/{model:path}", lambda catalog, name: _model(*catalog.card(name)), needs_model=False),
]
PROTOCOL = Protocol(("",), _ROUTES, error_body)
