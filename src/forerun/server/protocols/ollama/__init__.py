"""Ollama's API."""

from functools import partial

from forerun.frontend.request import RequestOptions
from forerun.server.chat import prepare_chat
from forerun.server.protocols.base import Protocol, Route
from forerun.server.protocols.ollama.models import API_VERSION, listing, show
from forerun.server.protocols.ollama.requests import OllamaChatRequest, OllamaGenerateRequest, ShowRequest
from forerun.server.protocols.ollama.writer import LineWriter, error_body, loaded
from forerun.server.reply import Fields, Reply
from forerun.server.served_model import ServedModel
from forerun.text import encode_prompt


def _chat(served: ServedModel, request: OllamaChatRequest) -> LineWriter | Fields:
    name = request.model or served.name
    if not request.messages:
        return loaded(name, is_chat=True)
    return LineWriter(prepare_chat(served, request.job())[0], name, request.stream, is_chat=True)


def _generate(served: ServedModel, request: OllamaGenerateRequest) -> LineWriter | Fields:
    name = request.model or served.name
    if not request.prompt:
        return loaded(name, is_chat=False)
    job = request.job()
    if not request.raw and (request.system or served.checkpoint.has_chat_template):
        return LineWriter(prepare_chat(served, job)[0], name, request.stream, is_chat=False)
    prompt = [*request.context, *encode_prompt(served.checkpoint, served.check_length(request.prompt))]
    [choice] = served.choices([encode_prompt(served.checkpoint, prompt)], job.params, RequestOptions())
    return LineWriter(Reply(served, choice), name, request.stream, is_chat=False)


def _routes(served: ServedModel) -> list[Route]:
    return [
        Route("POST", "/api/chat", partial(_chat, served), OllamaChatRequest),
        Route("POST", "/api/generate", partial(_generate, served), OllamaGenerateRequest),
        Route("POST", "/api/show", lambda _: show(served), ShowRequest),
        Route("GET", "/api/tags", partial(listing, served)),
        Route("GET", "/api/ps", partial(listing, served)),
        Route("GET", "/api/version", lambda: {"version": API_VERSION}),
    ]


PROTOCOL = Protocol(("/api/",), _routes, error_body, takes_any_content_type=True)
