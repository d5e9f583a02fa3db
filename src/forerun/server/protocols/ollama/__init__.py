"""Ollama's API."""

import re
from collections.abc import Sequence
from dataclasses import replace

from forerun.frontend.request import RequestOptions
from forerun.server.chat import chat_prompt, prepare_chat
from forerun.server.errors import ApiError
from forerun.server.protocols.base import Protocol, Route
from forerun.server.protocols.ollama.models import API_VERSION, listing, running, show
from forerun.server.protocols.ollama.requests import OllamaChatRequest, OllamaGenerateRequest, ShowRequest
from forerun.server.protocols.ollama.writer import LineWriter, error_body, without_reply
from forerun.server.reply import Fields, Reply
from forerun.server.served_model import ServedModel
from forerun.text import encode_prompt
from forerun.utils.log import notice as notice
from forerun.utils.log import notice_once

# Tokens that start a turn. A model that has one was probably trained to be asked through a template.
_TURN_MARKER = re.compile(
    r"im_start|turn\b|start_header|start_of_role|\[INST\]|\W(user|assistant|start)\W", re.IGNORECASE
)


def _chat(served: ServedModel, request: OllamaChatRequest) -> LineWriter | Fields:
    name = _name_for(served, request.model)
    if not request.messages:
        return without_reply(name, is_chat=True)
    return LineWriter(prepare_chat(served, request.job())[0], name, request.stream, is_chat=True)


def _generate(served: ServedModel, request: OllamaGenerateRequest) -> LineWriter | Fields:
    name = _name_for(served, request.model)
    if not request.replies:
        return without_reply(name, is_chat=False)
    job = request.job()
    options = RequestOptions(job.is_strict)
    if request.suffix:
        [choice] = served.infill_choices([served.infill_prompt(request.prompt, request.suffix)], job.params, options)
        reply = Reply(served, choice)
    elif not request.raw and (request.system or request.images or served.checkpoint.has_chat_template):
        job.may_go_on = False  # its client sends back tokens, which are cached as they are
        if job.context and job.truncates:
            job.context = _latest(served, job.context, len(chat_prompt(served, replace(job, context=())).tokens))
        [reply] = prepare_chat(served, job)
    else:
        if not request.raw:
            _check_needs_no_template(served)
        own = encode_prompt(served.checkpoint, served.check_length(request.prompt))
        job.context = _latest(served, job.context, len(own)) if job.truncates else job.context
        [choice] = served.choices([encode_prompt(served.checkpoint, [*job.context, *own])], job.params, options)
        reply = Reply(served, choice)
    return LineWriter(reply, name, request.stream, is_chat=False, dropped=len(request.context) - len(job.context))


def _name_for(served: ServedModel, asked: str | None) -> str:
    """As it was spelt, unless the default model answers in its place."""
    return asked if asked and served.has(asked) else served.name


def _latest(served: ServedModel, context: Sequence[int], new_tokens: int) -> Sequence[int]:
    """Its client sends back what it gets, so after one large step the prefix stays the same for many turns."""
    room = max(served.session.max_length * 3 // 4 - new_tokens, 0)
    return context if len(context) <= room else context[len(context) - room // 2 :]


def _check_needs_no_template(served: ServedModel) -> None:
    """Ollama too gives a base model its prompt as it is."""
    model = served.checkpoint
    if any(_TURN_MARKER.search(token.content) for token in model.tokenizer.added_tokens_decoder.values()):
        remedy = "start the server with --chat-template, or set raw to true to send the prompt as it is"
        raise ApiError(f"{served.name} has the tokens of a chat model, but no chat template; {remedy}", param="raw")
    notice_once(f"{model.name} has no chat template, so /api/generate sends it each prompt as it is")


_ROUTES = [
    Route("POST", "/api/chat", _chat, OllamaChatRequest),
    Route("POST", "/api/generate", _generate, OllamaGenerateRequest),
    Route("POST", "/api/show", show, ShowRequest, needs_model=False),
    Route("GET", "/api/tags", listing, needs_model=False, lists="models"),
    Route("GET", "/api/ps", running, needs_model=False, lists="models"),
    Route("GET", "/api/version", lambda _: {"version": API_VERSION}, needs_model=False),
]
PROTOCOL = Protocol(("/api/",), _ROUTES, error_body, takes_any_content_type=True)
