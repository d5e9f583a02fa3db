"""Ollama's API."""

import re
from functools import partial

from forerun.frontend.request import RequestOptions
from forerun.server.chat import prepare_chat
from forerun.server.errors import ApiError
from forerun.server.protocols.base import Protocol, Route
from forerun.server.protocols.ollama.models import API_VERSION, listing, show
from forerun.server.protocols.ollama.requests import OllamaChatRequest, OllamaGenerateRequest, ShowRequest
from forerun.server.protocols.ollama.writer import LineWriter, error_body, loaded
from forerun.server.reply import Fields, Reply
from forerun.server.served_model import ServedModel
from forerun.text import encode_prompt
from forerun.utils.log import notice_once

# Tokens that start a turn. A model that has one was probably trained to be asked through a template.
_TURN_MARKER = re.compile(
    r"im_start|turn\b|start_header|start_of_role|\[INST\]|\W(user|assistant|start)\W", re.IGNORECASE
)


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
        job.may_go_on = False  # its client sends back tokens, which are cached as they are
        return LineWriter(prepare_chat(served, job)[0], name, request.stream, is_chat=False)
    if not request.raw:
        _check_needs_no_template(served)
    prompt = [*request.context, *encode_prompt(served.checkpoint, served.check_length(request.prompt))]
    [choice] = served.choices([encode_prompt(served.checkpoint, prompt)], job.params, RequestOptions(job.is_strict))
    return LineWriter(Reply(served, choice), name, request.stream, is_chat=False)


def _check_needs_no_template(served: ServedModel) -> None:
    """Ollama too gives a base model its prompt as it is."""
    model = served.checkpoint
    if any(_TURN_MARKER.search(token.content) for token in model.tokenizer.added_tokens_decoder.values()):
        remedy = "start the server with --chat-template, or set raw to true to send the prompt as it is"
        raise ApiError(f"{served.name} has the tokens of a chat model, but no chat template; {remedy}", param="raw")
    notice_once(f"{model.name} has no chat template, so /api/generate sends it each prompt as it is")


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
